FROM badbatch-test-debian
ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin PGDATA=/var/lib/postgresql/data
COPY local /usr/local
COPY start-postgres.sh /
RUN useradd --system postgres && install -d -o postgres -m 700 "$PGDATA"
CMD ["bash", "/start-postgres.sh"]

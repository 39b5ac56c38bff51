FROM badbatch-test-debian
ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
COPY local /usr/local
RUN useradd --uid 1000 seaweed && install -d -o seaweed /data
WORKDIR /data

FROM badbatch-test-debian
ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
COPY local /usr/local
RUN useradd --system redis && install -d -o redis /data
WORKDIR /data

FROM badbatch-test-debian
ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8
COPY local /usr/local
COPY etc /etc

#!/bin/bash
# An S3 server on loopback, with the bucket `volumes` and made-up credentials. Needs `weed` (conda-forge's seaweedfs).
#
#   seaweedfs.sh start DIR    start it; clients then need the variables in DIR/env
#   seaweedfs.sh stop DIR
set -euo pipefail
DIR=$(readlink -m "${2:?usage: $0 start DIR | stop DIR}")

free_ports() {
    python3 -c 'import socket
print(*(server.getsockname()[1] for server in [socket.create_server(("127.0.0.1", 0)) for _ in range(8)]))'
}

start() {
    mkdir -p "$DIR/data"
    cd "$DIR"
    read -r master master_rpc volume volume_rpc filer filer_rpc s3 s3_rpc < <(free_ports)
    cat >identities.json <<'JSON'
{"identities": [
  {"name": "writer", "credentials": [{"accessKey": "writer", "secretKey": "made-up-secret"}],
   "actions": ["Read", "List", "Write"]},
  {"name": "reader", "credentials": [{"accessKey": "reader", "secretKey": "made-up-secret"}],
   "actions": ["Read", "List"]}
]}
JSON
    cat >env <<ENV
export AWS_ENDPOINT_URL=http://127.0.0.1:$s3
export AWS_ACCESS_KEY_ID=writer
export AWS_SECRET_ACCESS_KEY=made-up-secret
export AWS_EC2_METADATA_DISABLED=true
ENV
    env -i WEED_MASTER_VOLUME_GROWTH_COPY_1=1 setsid "$(type -P weed)" server -dir=data -ip=127.0.0.1 -ip.bind=127.0.0.1 \
        -master.telemetry=false -master.peers=none -master.volumeSizeLimitMB=256 \
        -master.port="$master" -master.port.grpc="$master_rpc" \
        -volume.port="$volume" -volume.port.grpc="$volume_rpc" -volume.max=32 -volume.minFreeSpace=0 \
        -filer.port="$filer" -filer.port.grpc="$filer_rpc" -filer.localSocket=filer.sock \
        -s3 -s3.port="$s3" -s3.port.grpc="$s3_rpc" -s3.port.iceberg=0 -s3.localSocket=s3.sock \
        -s3.config=identities.json </dev/null >server.log 2>&1 &
    echo $! >pid
    until (: <"/dev/tcp/127.0.0.1/$s3") 2>/dev/null; do
        if ((SECONDS > 60)) || ! kill -0 "$(<pid)"; then
            tail server.log >&2
            stop
            exit 1
        fi
        sleep 0.2
    done
    echo "s3.bucket.create -name volumes" |
        timeout 30 weed shell -master="127.0.0.1:$master.$master_rpc" -filer="127.0.0.1:$filer.$filer_rpc" >shell.log 2>&1
}

stop() {
    [ -f "$DIR/pid" ] || return 0
    kill -KILL "$(<"$DIR/pid")" 2>/dev/null || true # its data is thrown away
    rm "$DIR/pid"
}

case $1 in
start | stop) "$1" ;;
*) echo "usage: $0 start DIR | stop DIR" >&2 && exit 2 ;;
esac

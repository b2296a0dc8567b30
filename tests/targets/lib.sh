# Sourced by each NAME.sh, which defines install, installed, start and stop, and then calls `main "$@"`.
#
#   NAME.sh install      install the scheduler on Debian 12, as root
#   NAME.sh installed    succeed if it can be started here, or say what is missing
#   NAME.sh start DIR    start it; clients then need DIR/bin on PATH and the variables in DIR/env
#   NAME.sh stop DIR
set -euo pipefail
HERE=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
PATH=$PATH:/usr/sbin:/sbin
TREE=/var/cache/blockseg-tests/$(basename "$0" .sh) # for what is unpacked rather than installed

main() {
    case ${1:-} in
    install | installed) "$1" ;;
    start | stop)
        DIR=$(readlink -m "${2:?give a folder}")
        NAMESPACE=blockseg-$(printf %s "$DIR" | sha1sum | cut -c1-10)
        if [ "$1" = start ]; then
            mkdir -p "$DIR/bin"
            chmod 755 "$DIR"
            : >"$DIR/env"
        else
            set +e
        fi
        "$1"
        ;;
    *) echo "usage: $0 install | installed | start DIR | stop DIR" >&2 && exit 2 ;;
    esac
}

apt_install() {
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive command apt-get install -y -qq --no-install-recommends iproute2 "$@"
}

debian_mirror() { apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Release: bookworm' | sed -n 1p; }

# unpack_debs SUITE STATUS PACKAGE...: unpack into $TREE the packages, and those dependencies that the dpkg status
# file STATUS does not list. Nothing is installed, so no daemon starts and no command appears on the machine's PATH.
unpack_debs() {
    local suite=$1 status=$2 state=$TREE/apt mirror deb
    shift 2
    type -P ip >/dev/null || apt_install
    mirror=$(debian_mirror)
    mkdir -p "$state"/{lists,archives}/partial
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" >"$state/sources.list"
    local apt=(apt-get -qq -o "Dir::Etc::SourceList=$state/sources.list" -o Dir::Etc::SourceParts=-
        -o "Dir::State::Lists=$state/lists" -o "Dir::State::Status=$status" -o "Dir::Cache=$state" -o Debug::NoLocking=1)
    "${apt[@]}" update
    "${apt[@]}" install --download-only --reinstall --no-install-recommends "$@"
    for deb in "$state"/archives/*.deb; do dpkg-deb -x "$deb" "$TREE"; done
    rm -r "$state"
}

# need PROGRAM...: what a real scheduler's `installed` checks.
need() {
    local program
    for program in ip nsenter "$@"; do
        type -P "$program" >/dev/null || { echo "$program is not installed" && return 1; }
    done
    unshare --net true 2>/dev/null || { echo "only root can make a network namespace" && return 1; }
}

# The daemons get a network of their own that has only loopback.
make_network() {
    ip netns add "$NAMESPACE"
    ip -n "$NAMESPACE" link set lo up
    ip -n "$NAMESPACE" address add 127.0.0.2/8 dev lo # glibc resolves no name while 127.0.0.1 is the only address
}

remove_network() { [ ! -e "/run/netns/$NAMESPACE" ] || ip netns delete "$NAMESPACE"; }

inside() { nsenter --net="/run/netns/$NAMESPACE" "$@"; }

# publish NAME VALUE: set a variable here and for clients.
publish() {
    export "$1=$2"
    printf 'export %s=%q\n' "$1" "$2" >>"$DIR/env"
}

# wrap PROGRAM...: put clients into DIR/bin that run inside the network, through the command in THROUGH if set.
wrap() {
    local program
    for program; do
        printf '#!/bin/sh\nexec %q --net=%q %s"$@"\n' "$(type -P nsenter)" "/run/netns/$NAMESPACE" \
            "$(printf '%q ' "${THROUGH[@]}" "$(type -P "$program")")" >"$DIR/bin/${program##*/}"
        chmod +x "$DIR/bin/${program##*/}"
    done
}

# daemon NAME COMMAND...: run in the background, inside the network, with its output in DIR/NAME.log.
daemon() {
    setsid nsenter --net="/run/netns/$NAMESPACE" "${@:2}" </dev/null >>"$DIR/$1.log" 2>&1 &
    echo $! >>"$DIR/pids"
}

# wait_for SECONDS COMMAND...
wait_for() {
    local deadline=$((SECONDS + $1))
    until "${@:2}" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || { echo "gave up waiting for: ${*:2}" >&2 && return 1; }
        sleep 0.1
    done
}

has_ended() { ! grep -qs '^State:.[^Z]' "/proc/$1/status"; }

# stop_daemons [SIGNAL]
stop_daemons() {
    local pid
    [ -f "$DIR/pids" ] || return 0
    for pid in $(tac "$DIR/pids"); do
        kill "-${1:-TERM}" "$pid" 2>/dev/null && { wait_for 10 has_ended "$pid" || kill -KILL "$pid"; }
    done
    rm "$DIR/pids"
}

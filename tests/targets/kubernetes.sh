#!/bin/bash
# Kubernetes with one real node: conda-forge's control plane and kubelet, Debian's containerd. Needs cgroup v1.
# `install` builds the Dockerfile with buildah, from the checkout as it is then. It pulls nothing: a minimal Debian 12
# with Debian's Python 3.11 stands in for the base image.
. "$(dirname "$0")/lib.sh"

CONTROLLERS=(cpu cpuacct cpuset memory devices freezer blkio pids systemd)
IMAGE=localhost/blockseg:test
PAUSE=localhost/pause:test # holds a pod's namespaces open

install() {
    if [ ! -e "$TREE/installed" ]; then
        unpack_debs bookworm /var/lib/dpkg/status containerd runc containernetworking-plugins
        micromamba create -qy -p "$TREE/conda" -c conda-forge etcd kubernetes-{server,node,client}
        touch "$TREE/installed"
    fi
    { type -P buildah && type -P mmdebstrap; } >/dev/null || apt_install buildah mmdebstrap
    [ -e "$TREE/base.tar" ] || make_base
    build_images
}

installed() { need && { [ -e "$TREE/image.tar" ] || ! echo "$TREE/image.tar is missing"; }; }

make_base() {
    mmdebstrap --quiet --variant=apt --include=python3-pip,ca-certificates --format=tar \
        --customize-hook='rm "$1"/usr/lib/python3.11/EXTERNALLY-MANAGED' \
        --customize-hook='ln -s /usr/bin/python3 "$1"/usr/local/bin/python' \
        bookworm "$TREE/base.draft" "deb $(debian_mirror) bookworm main"
    mv "$TREE/base.draft" "$TREE/base.tar"
}

builder() { buildah --root "$TREE/builder" --runroot "$TREE/builder/run" --storage-driver vfs "$@"; }

build_images() {
    local base certificates=/etc/ssl/certs/ca-certificates.crt
    rm -rf "$TREE"/{builder,image.tar,pause.tar}
    base=$(builder from scratch)
    builder add --quiet "$base" "$TREE/base.tar" /
    builder copy --quiet "$base" "$certificates" "$certificates" # pip trusts what this machine trusts
    builder config --env PATH=/usr/local/bin:/usr/bin --env "PIP_CERT=$certificates" "$base"
    builder commit --quiet "$base" docker.io/library/python:3.11-slim
    builder config --cmd "sleep infinity" "$base"
    builder commit --quiet --rm "$base" "docker-archive:$TREE/pause.tar:$PAUSE"
    builder build --quiet --pull-never --isolation chroot --tag "docker-archive:$TREE/image.tar:$IMAGE" "$HERE/../.."
    rm -rf "$TREE/builder"
}

# The node's cgroups lie below the caller's, whose limits therefore still apply.
make_cgroups() {
    local controller path
    for controller in "${CONTROLLERS[@]}"; do
        path=/sys/fs/cgroup/$controller$(sed -En "s/^[0-9]+:(name=)?$controller://p" /proc/self/cgroup)/$NAMESPACE
        mkdir "$path"
        echo "$path" >>cgroups
        if [ "$controller" = cpuset ]; then cp "$path"/../cpuset.{cpus,mems} "$path"; fi
    done
}

start_control_plane() {
    local programs=$TREE/conda/bin token=$(openssl rand -hex 16)
    openssl req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt -days 2 -subj /CN=test \
        -addext subjectAltName=IP:127.0.0.1 2>setup.log
    echo "$token,admin,1,system:masters" >tokens.csv
    cat >kubeconfig <<END
{"apiVersion": "v1", "kind": "Config", "current-context": "test",
 "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
 "clusters": [{"name": "test", "cluster": {"server": "https://127.0.0.1:6443", "certificate-authority": "tls.crt"}}],
 "users": [{"name": "test", "user": {"token": "$token"}}]}
END
    THROUGH=(env "KUBECONFIG=$DIR/kubeconfig" "KUBECACHEDIR=$DIR/cache")
    wrap "$programs/kubectl"
    daemon etcd "$programs/etcd" --data-dir etcd --unsafe-no-fsync
    daemon apiserver "$programs/kube-apiserver" --etcd-servers http://127.0.0.1:2379 \
        --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --endpoint-reconciler-type none \
        --service-cluster-ip-range 127.99.0.0/24 --tls-cert-file tls.crt --tls-private-key-file tls.key \
        --token-auth-file tokens.csv --authorization-mode RBAC --disable-admission-plugins ServiceAccount \
        --service-account-key-file tls.key --service-account-signing-key-file tls.key --service-account-issuer test
    wait_for 90 kubectl get --raw /readyz
    local alone=(--kubeconfig kubeconfig --leader-elect=false --secure-port 0)
    daemon controllers "$programs/kube-controller-manager" "${alone[@]}" --controllers \
        job,garbagecollector,ttl-after-finished,podgc,nodelifecycle,namespace,resourcequota,persistentvolume-binder
    daemon scheduler "$programs/kube-scheduler" "${alone[@]}"
}

start_node() {
    cat >containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$PAUSE"
restrict_oom_score_adj = true
disable_apparmor = true
cni = { bin_dir = "$TREE/usr/lib/cni", conf_dir = "$DIR/cni" }
END
    mkdir -p cni node/{lib,log}
    cat >cni/pods.conflist <<END
{"cniVersion": "0.4.0", "name": "pods",
 "plugins": [{"type": "bridge", "ipam": {"type": "host-local", "subnet": "127.98.0.0/24"}}]}
END
    cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: 127.0.0.1
healthzPort: 0
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
resolvConf: ""
oomScoreAdj: 0
makeIPTablesUtilChains: false
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: 0%}
volumePluginDir: /var/lib/kubelet/volume-plugins
volumeStatsAggPeriod: 2s
authentication: {anonymous: {enabled: false}, webhook: {enabled: false}, x509: {clientCAFile: $DIR/tls.crt}}
authorization: {mode: AlwaysAllow}
END
    make_cgroups
    daemon node bash -c 'while read -r path; do echo $$ >"$path/cgroup.procs"; done <cgroups; exec "$@"' - \
        unshare --cgroup --mount --pid --mount-proc --kill-child env -i "PATH=$PATH" "$HERE/kubernetes.sh" node
    wait_for 180 kubectl wait --for=condition=Ready node/node --timeout=5s
    wait_for 30 has_no_taints
}

has_no_taints() { [ -z "$(kubectl get node/node -o 'jsonpath={.spec.taints}')" ]; }

# Process 1 of the node's own mount, cgroup and process namespaces: all containers end with it.
node() {
    local controller setting
    PATH=$TREE/usr/bin:$TREE/usr/sbin:$TREE/conda/bin:$PATH
    mount -t tmpfs tmpfs /run
    mount --bind node/lib /var/lib
    mount --bind node/log /var/log
    umount -R /sys/fs/cgroup
    mount -t tmpfs tmpfs /sys/fs/cgroup
    for controller in "${CONTROLLERS[@]}"; do
        mount --mkdir -t cgroup -o "${controller/systemd/none,name=systemd}" cgroup "/sys/fs/cgroup/$controller"
    done
    # The kubelet insists on these machine-wide settings. It is shown copies, so that the machine keeps its own.
    for setting in vm/{overcommit_memory=1,panic_on_oom=0} kernel/{panic=10,panic_on_oops=1} \
        kernel/keys/root_max{keys=1000000,bytes=25000000}; do
        echo "${setting#*=}" >"/run/${setting##*/}"
        mount --bind "/run/${setting##*/}" "/proc/sys/${setting%=*}"
    done
    mount --make-rshared /
    containerd --config containerd.toml &
    wait_for 30 ctr --namespace k8s.io images import "$TREE/pause.tar"
    ctr --namespace k8s.io images import "$TREE/image.tar"
    kubelet --config kubelet.yaml --kubeconfig kubeconfig --hostname-override node --node-ip 127.0.0.2 &
    wait
}

start() {
    make_network
    cd "$DIR"
    PATH=$DIR/bin:$PATH
    start_control_plane
    start_node
}

stop() {
    stop_daemons KILL
    remove_network
    [ ! -e "$DIR/cgroups" ] || { wait_for 20 remove_cgroups && rm "$DIR/cgroups"; }
}

remove_cgroups() {
    local path
    while read -r path; do [ ! -e "$path" ] || find "$path" -type d -delete || return; done <"$DIR/cgroups"
}

if [ "${1:-}" = node ]; then node; else main "$@"; fi

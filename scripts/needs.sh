# shellcheck shell=bash
# Sourced by other scripts, to install a program that is not on PATH. Where that cannot be done, whatever
# runs the program fails.

# from_conda PROGRAM PACKAGE: into $SHARDGATE_CACHE, and onto PATH.
from_conda() {
  command -v "$1" >/dev/null || install_from_conda "$@"
}

# install_from_conda PROGRAM PACKAGE...: even if PATH has the program.
install_from_conda() {
  local conda prefix=${SHARDGATE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/shardgate}/$2
  if [[ ! -x $prefix/bin/$1 ]] && conda=$(command -v micromamba || command -v mamba || command -v conda); then
    "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "${@:2}" >&2
  fi
  PATH=$prefix/bin:$PATH
}

# from_debian PROGRAM PACKAGE...: only as root, as in a container.
from_debian() {
  PATH=$PATH:/usr/sbin
  if command -v "$1" >/dev/null || [[ $EUID -ne 0 ]] || ! command -v apt-get >/dev/null; then return; fi
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "${@:2}" >/dev/null
}

# kine has no package, so Go builds it, unoptimised. Its SQLite needs a C compiler.
need_kine() {
  local version=v0.17.6
  local bin=${SHARDGATE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/shardgate}/kine-$version/bin
  if [[ ! -x $bin/kine ]]; then
    from_conda go go
    GOBIN=$bin CGO_ENABLED=1 CC=cc CGO_CFLAGS='-O0 -DSQLITE_ENABLE_DBSTAT_VTAB=1' \
      go install -gcflags='all=-N -l -dwarf=false' -ldflags='-s -w' "github.com/k3s-io/kine@$version"
  fi
  PATH=$bin:$PATH
}

# The programs that scripts/test runs, apart from compilers.
need_test_tools() {
  from_debian curl curl
  KUBEBUILDER_ASSETS=$(scripts/kube-tools)
  export KUBEBUILDER_ASSETS
  from_conda helm kubernetes-helm
  from_conda bwrap bubblewrap
  need_kine
  # The tests load the libraries of these two from beside their programs.
  install_from_conda nss_wrapper.pl nss_wrapper
  install_from_conda faketime libfaketime
  from_debian haproxy haproxy
  from_debian openssl openssl
  from_debian certutil libnss3-tools
  [[ -n ${CHROMIUM:-}$(type -P chromium-browser google-chrome) ]] || from_debian chromium chromium fonts-dejavu-core
}

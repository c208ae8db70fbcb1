#!/usr/bin/env bash
# Runs the semantics and runtime tests on other platforms, from a Linux x86-64 machine.
#
#   scripts/check_platforms.sh [windows] [aarch64] [oldest] [newest] [-- pytest's arguments]
#
# It needs micromamba, and Debian's wine, wine64, qemu-user, libc6-arm64-cross and libstdc++6-arm64-cross.
# Each platform's Python is kept in $PLATFORMS_DIR. Delete it to get newer releases.
set -euo pipefail
cd "$(dirname "$0")/.."

OLDEST_PYTHON=3.11 EMULATED_PYTHON=3.12 NEWEST_PYTHON=3.15
home=$(realpath -m "${PLATFORMS_DIR:-build/platforms}")

platforms=()
while [ $# -gt 0 ] && [ "$1" != -- ]; do platforms+=("$1") && shift; done
[ ${#platforms[@]} -gt 0 ] || platforms=(windows aarch64 oldest newest)
tests=("${@:2}")
[ ${#tests[@]} -gt 0 ] || tests=(@tests/every_platform.txt)

# create FOLDER CONDA_PLATFORM PACKAGE
create() {
    [ -d "$home/$1" ] || micromamba create --yes --quiet --prefix "$home/$1" --platform "$2" \
        --override-channels --channel conda-forge "$3"
}

uv() { "$home/uv/bin/uv" --no-python-downloads "$@"; }

# install RESOLUTION PYTHON_VERSION PLATFORM FOLDER: poolkit's dependencies, and what the tests need.
install() {
    local wheels=(--python-version "$2" --python-platform "$3" --only-binary :all:) pins
    pins=$(uv pip compile "${wheels[@]}" --resolution "$1" --no-header --no-annotate pyproject.toml)
    echo "Python $2:" $pins
    uv pip install --quiet "${wheels[@]}" --target "$home/$4" $pins pytest scipy mpmath 'dask[array]'
}

run_tests() {
    PYTHONPATH=$PWD/src "$@" -m pytest -q -W error::DeprecationWarning -p no:cacheprovider "${tests[@]}"
}

windows() {
    create windows win-64 python=$EMULATED_PYTHON
    install highest $EMULATED_PYTHON windows windows/Lib/site-packages
    export WINEPREFIX=$home/wine WINEDEBUG=-all WINEPATH=$home/windows/Library/bin
    [ -d "$WINEPREFIX" ] || wineboot --init
    # Wine 8's C library lacks functions that NumPy 2 calls, so Microsoft's is used, which comes with Python.
    # Its WMI would crash `platform.machine`, and its debugger would turn a crash into a hang.
    export WINEDLLOVERRIDES='ucrtbase=n;wbemprox,winedbg.exe='
    run_tests wine "$home/windows/python.exe" </dev/null 2>&1 | cat  # Python there needs pipes or a console
}

aarch64() {
    CONDA_OVERRIDE_GLIBC=2.36 create aarch64 linux-aarch64 python=$EMULATED_PYTHON
    install highest $EMULATED_PYTHON aarch64-manylinux_2_36 aarch64/lib/python$EMULATED_PYTHON/site-packages
    # This becomes `sys.executable`, so that the processes that tests start are emulated too.
    cat >"$home/aarch64/bin/emulated" <<'END'
#!/bin/sh
exec qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu -0 "$0" "$(dirname "$0")/python" "$@"
END
    chmod +x "$home/aarch64/bin/emulated"
    # QEMU 7.2 aborts when the forked child of a process with threads starts a thread, and it ignores
    # a limit on the address space. The test of ten thousand shapes would outlast its time limit.
    local deselect=--deselect=tests/safety/test_faults.py::test_
    tests+=("$deselect"{'worker_processes_finish[fork]',a_child,running_out_of_memory,memory_stays_flat})
    run_tests "$home/aarch64/bin/emulated"
}

# native FOLDER RESOLUTION PYTHON_VERSION
native() {
    create "$1" linux-64 "python=$3"
    install "$2" "$3" linux "$1/lib/python$3/site-packages"
    run_tests "$home/$1/bin/python"
}

oldest() { native oldest lowest-direct $OLDEST_PYTHON; }
newest() { native newest highest $NEWEST_PYTHON; }

create uv linux-64 uv
for platform in "${platforms[@]}"; do
    echo "== $platform"
    case $platform in
    windows | aarch64 | oldest | newest) ("$platform") ;;
    *) echo "There is no such platform. Choose from windows, aarch64, oldest and newest." >&2 && exit 2 ;;
    esac
done

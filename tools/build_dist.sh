#!/usr/bin/env bash
# For `make dist`: builds an sdist, and from it a manylinux wheel for each Python that is named.
set -euo pipefail

MAX_BYTES=5000000
ARCH=$(uname -m)
TOOLCHAIN=$PWD/.venv/gcc-10
GCC=$TOOLCHAIN/bin/$ARCH-conda-linux-gnu

die() { echo "$*" >&2; exit 1; }

for python in "$@"; do
  "$python" -c '' 2>/dev/null || die "$python is missing or does not run. Install it, or name the" \
    "interpreters to build for: make dist PYTHONS='python3.11 /path/to/python3.12'"
done

# The system's compiler would tie the wheels to the system's glibc and libstdc++. GCC 10 is the last
# whose headers ask nothing of libstdc++ that manylinux_2_28 lacks.
if [[ ! -e $TOOLCHAIN/ready ]]; then
  command -v micromamba >/dev/null ||
    die "Portable wheels need micromamba, to fetch their compiler. For a wheel that only has to" \
      "run on systems as new as this one: pip wheel --no-deps ."
  micromamba create -qy -p "$TOOLCHAIN" --override-channels -c conda-forge \
    "gxx_impl_linux-${ARCH/x86_/}=10" "sysroot_linux-${ARCH/x86_/}=2.17"
  rm -f "$TOOLCHAIN"/lib/gcc/*/*/specs  # It would put this folder in each module's RPATH.
  touch "$TOOLCHAIN/ready"
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
rm -rf dist ./*.egg-info  # An old list of sources would add to MANIFEST.in.
python -m build -q --sdist -o "$work/dist"

# These replace the flags that each Python was built with. Debian's pyconfig.h needs /usr/include.
flags="-DNDEBUG -pthread -idirafter /usr/include" link="$GCC-g++ -shared -pthread -s"
export CC=$GCC-gcc CXX=$GCC-g++ CFLAGS=$flags CXXFLAGS=$flags LDSHARED=$link LDCXXSHARED=$link
unset CPPFLAGS LDFLAGS
for python in "$@"; do
  echo "Building a wheel for $python, which takes a few minutes."
  source=$(mktemp -d -p "$work")
  tar -xf "$work"/dist/*.tar.gz -C "$source" --strip-components 1
  pip --python "$(command -v "$python")" wheel -q --no-deps -w "$work/wheels" "$source"
done

# This fails if a module needs anything that the tag does not promise.
auditwheel repair --plat "manylinux_2_28_$ARCH" --only-plat -w "$work/dist" "$work"/wheels/*.whl
large=$(find "$work/dist" -type f -size "+$((MAX_BYTES - 1))c" -printf '%f (%s bytes) ')
[[ -z $large ]] || die "A package must be under $MAX_BYTES bytes: $large"
mv "$work/dist" dist
wc -c dist/*

#!/bin/sh
# Run the backend tests on the Arm paths from an x86 Linux machine, under emulation.
#
#     tools/test_arm.sh FOLDER [pytest arguments]
#
# It needs qemu-aarch64-static (Debian: qemu-user-static), micromamba, and Forerun's environment as python3.
# FOLDER gets an Arm Python. Kernels are cross-compiled, unless EMULATE_COMPILER=1, which is far slower.
# The emulated CPU has i8mm. With QEMU_CPU=neoverse-n1 it has only the dot product.
set -eu
folder=$(realpath -m "${1:?name a folder for the Arm Python}")
shift
cd "$(dirname "$0")/.."

if [ ! -x "$folder/python" ]; then
  micromamba create -q -y -p "$folder/env" --platform linux-aarch64 -c conda-forge python=3.12 sysroot_linux-aarch64=2.34
  python3 -m pip install -q --no-compile --target "$folder/site" --only-binary=:all: --python-version 3.12 \
    --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
    --platform manylinux_2_31_aarch64 --platform manylinux_2_34_aarch64 \
    . pytest hypothesis httpx scipy
  rm -r "$folder/site/forerun"
fi

# Python finds itself through argv[0], so it starts the kernel compiler through this file too.
cat > "$folder/python" <<EOF
#!/bin/sh
if [ "\$*" = "-P -m forerun.backends.cpu.kernels" ] && [ "${EMULATE_COMPILER:-0}" = 0 ]; then
  exec env -u PYTHONHOME PYTHONPATH="$PWD/src" "$(command -v python3)" "$PWD/tools/arm_compiler.py"
fi
export PYTHONHOME="$folder/env" QEMU_CPU="${QEMU_CPU:-max,sve=off,sme=off,pauth=off}"
exec qemu-aarch64-static -L "$folder/env/aarch64-conda-linux-gnu/sysroot" -0 "\$0" "$folder/env/bin/python3.12" "\$@"
EOF
chmod +x "$folder/python"

# Left out: the tests that need torch, which this Python lacks.
[ $# -gt 0 ] || set -- tests/backends -k "not portable and not gpu and not fp8_and_fp4"
PYTHONPATH="$PWD/src:$folder/site" exec "$folder/python" -m pytest -o cache_dir="$folder/cache" "$@"

#!/bin/bash
# Run the tests on Windows's Python from an x86 Linux machine, under Wine.
#
#     tools/test_wine.sh FOLDER [pytest arguments]
#
# It needs Wine, MinGW's linker (Debian: wine wine64 binutils-mingw-w64-x86-64), micromamba and uv.
# FOLDER gets 3 GB: a Wine prefix, a Windows Python, and FOLDER/python, which starts that Python.
set -euo pipefail
folder=$(realpath -m "${1:?name a folder for the Windows Python}")
shift
cd "$(dirname "$0")/.."

if [ ! -x "$folder/python" ]; then
  mkdir -p "$folder"
  [ -d "$folder/env" ] || micromamba create -q -y -r "$folder/mamba" -p "$folder/env" --platform win-64 -c conda-forge python=3.11
  # Unlike pip, uv reads the dependencies' markers as Windows would.
  uv pip install -q --no-cache --target "$folder/env/Lib/site-packages" \
    --python-platform x86_64-pc-windows-msvc --python-version 3.11 ".[test]"
  rm -r "$folder/env/Lib/site-packages/forerun" # its metadata stays, and the tests run the checkout's source

  export WINEPREFIX="$folder/prefix" WINEDEBUG=-all
  WINEDLLOVERRIDES="mscoree,mshtml=" wine winecfg -v win10
  # Wheels built with Rust take random numbers from a library that Wine 8 lacks. This one forwards the call.
  printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' > "$folder/random.def"
  x86_64-w64-mingw32-ld --shared --entry 0 -o "$folder/env/bcryptprimitives.dll" "$folder/random.def"

  # Python cannot start under Wine with a file as its output, so both outputs go through pipes.
  cat > "$folder/python" <<END
#!/bin/bash
set -o pipefail
export WINEPREFIX="$folder/prefix" WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml="
export WINEPATH="Z:$folder/env;Z:$folder/env/Library/bin" LC_ALL=C.UTF-8
{ wine "$folder/env/python.exe" "\$@" 2>&1 >&3 3>&- | cat >&2; } 3>&1 | cat
END
  chmod +x "$folder/python"
fi

# Wine 8 says that it makes symbolic links, but makes none.
export HF_HUB_DISABLE_SYMLINKS=1
PYTHONPATH="Z:$PWD/src" exec "$folder/python" -m pytest -o cache_dir="Z:$folder/cache" "$@"

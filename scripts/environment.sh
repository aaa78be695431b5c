# Sourced by the scripts here. `use_environment DIR PIP_ARGUMENT...` makes a virtual environment in the
# checkout, installs into it when the requirements or the core have changed, and puts it first on PATH.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_environment() {
  local folder=$root/$1 python=${PYTHON:-python3} wanted
  shift
  wanted=$({ echo "$root $*"; cat "$root/pyproject.toml" "$root"/{tests,scripts/benchmarks}/requirements.txt \
    "$root"/shmarray/_core/*.{pyx,pxi,h}; } | cksum)
  if ! grep -qxsF "$wanted" "$folder/installed" || ! compgen -G "$root/shmarray/_core/*.so" >/dev/null; then
    echo "Installing into $folder" >&2
    if [ ! -x "$folder/bin/pip" ]; then
      "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
        { echo "shmarray needs Python 3.10 or later; name one in PYTHON" >&2; exit 1; }
      "$python" -m venv "$folder"
    fi
    "$folder/bin/python" -m pip install --quiet --editable "$root" "$@" >&2
    echo "$wanted" >>"$folder/installed"
  fi
  export PATH=$folder/bin:$PATH
}

# Sourced by demo.sh and test.sh: installs the checkout with $EXTRAS into .venv and activates that.
# VERSIONS=oldest or VERSIONS=newest takes that file in constraints/, and a .venv-oldest or .venv-newest.
cd "$(dirname "$0")/.."
venv=.venv${VERSIONS:+-$VERSIONS}
constraints=constraints/${VERSIONS:-pinned}.txt
[ -f "$constraints" ] || { echo "Error: VERSIONS must be oldest, pinned or newest" >&2; exit 2; }
[ -x "$venv/bin/pip" ] || python3 -m venv "$venv"
. "$venv/bin/activate"
echo "Installing into $venv from $constraints"
upgrade=
[ "${VERSIONS:-}" != newest ] || upgrade="--upgrade --upgrade-strategy eager"
pip install --quiet --disable-pip-version-check $upgrade "$(grep '^torch==' "$constraints" || echo torch)"
pip install --quiet --disable-pip-version-check $upgrade --constraint "$constraints" --editable ".${EXTRAS:-}"

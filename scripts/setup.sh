# Sourced by demo.sh and test.sh: installs the checkout with $EXTRAS into .venv and activates that.
# VERSIONS=oldest takes constraints/oldest.txt and a .venv-oldest instead.
cd "$(dirname "$0")/.."
venv=.venv${VERSIONS:+-$VERSIONS}
constraints=constraints/${VERSIONS:-pinned}.txt
[ -x "$venv/bin/pip" ] || python3 -m venv "$venv"
. "$venv/bin/activate"
echo "Installing into $venv from $constraints"
pip install --quiet --disable-pip-version-check "$(grep '^torch==' "$constraints")"
pip install --quiet --disable-pip-version-check --constraint "$constraints" --editable ".${EXTRAS:-}"

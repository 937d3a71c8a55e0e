#!/bin/bash
# Set up, then run the tests. Arguments go to pytest.
set -eu
EXTRAS='[test]'
. "$(dirname "$0")/setup.sh"
exec pytest -n 2 "$@"

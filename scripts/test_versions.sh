#!/bin/bash
# Run the tests on the oldest supported releases and on the newest. Arguments go to pytest.
set -u
cd "$(dirname "$0")/.."
status=0
for versions in oldest newest; do
    result=passed
    VERSIONS=$versions scripts/test.sh "$@" || { result=FAILED; status=1; }
    echo "$versions: $result with" $(".venv-$versions/bin/pip" freeze | grep -E '^(accelerate|deepspeed|torch|transformers|triton)==')
done
exit "$status"

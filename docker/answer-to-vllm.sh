#!/bin/sh
# Make the virtual environment $1 answer to the command `vllm` and to `import vllm`.
set -eu
package=$("$1/bin/python" -Pc 'import multigraft, os; print(os.path.dirname(multigraft.__file__))')
site=$("$1/bin/python" -Pc 'import sysconfig; print(sysconfig.get_path("purelib"))')
install -m 755 "$package/cli/bin/vllm" "$1/bin/vllm"
# Unlike PYTHONPATH, this outlasts a chart's own environment.
echo "$package/compat/shim" > "$site/vllm.pth"

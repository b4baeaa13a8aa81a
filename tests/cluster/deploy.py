"""Start a Ray as the commands do, and give Serve a config file, as `serve deploy` does."""

import json
import signal
import sys
from pathlib import Path

from multigraft.cluster.connection import local_ray

with local_ray(num_cpus=4):
    from ray import serve
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    config = json.loads(Path(sys.argv[1]).read_text())
    serve.start(http_options=config["http_options"])
    _get_global_client().deploy_apps(ServeDeploySchema.model_validate(config), _blocking=True)
    print("Serving the config", flush=True)
    signal.pause()

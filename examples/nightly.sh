#!/usr/bin/env bash
# Take the night's step, on the whole days so far in UTC:  nightly.sh CONFIG [options of spark-submit]
# It exits with 6 on an alarm.
# Under cron, set PATH so that spark-submit is found, and PYSPARK_PYTHON to the Python that has the package.
set -euo pipefail
config=$1
shift
today=${TODAY:-$(date -u +%F)}
# The lock keeps a slow night from overlapping the next. It is a file of its own, since the config may be a URI.
name=$(printf %s "$(realpath --quiet --canonicalize-existing -- "$config" || echo "$config")" | sha256sum | cut -c1-16)
lock=${TMPDIR:-/tmp}/crm-spark-$UID-$name.lock
exec flock --nonblock "$lock" spark-submit "$@" "$(dirname "$0")/../jobs/advance.py" -c "$config" --json \
  --exit-code --until "$today"

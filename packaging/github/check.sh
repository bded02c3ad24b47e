#!/usr/bin/env bash
# The Action's one step. Where sudo needs no password the daemon alone gets root; elsewhere the sampler does without.
set -euo pipefail

if ! command -v leakline >/dev/null; then
    folder=$RUNNER_TEMP/leakline
    if [[ -n $LEAKLINE_PACKAGE ]]; then
        python3 -m pip install --quiet --target "$folder" "$LEAKLINE_PACKAGE"
    else
        for crate in tracer-cli tracer-daemon; do
            cargo install --quiet --locked --root "$folder" --target-dir "$folder/target" --path "$GITHUB_ACTION_PATH/$crate"
        done
    fi
    PATH=$PATH:$folder/bin
fi

mapfile -d '' flags < <(xargs --no-run-if-empty printf '%s\0' <<<"$LEAKLINE_FLAGS")
wait $! # A quote that is not closed must not drop a limit.
mkdir -p "$LEAKLINE_RESULTS"
status=0
leakline check --force --output "$LEAKLINE_RESULTS/run.leakline" --junit "$LEAKLINE_RESULTS/junit.xml" \
    --sarif "$LEAKLINE_RESULTS/results.sarif" --markdown "$GITHUB_STEP_SUMMARY" "${flags[@]}" \
    -- bash -eo pipefail -c "$LEAKLINE_RUN" || status=$?
echo "status=$status" >>"$GITHUB_OUTPUT"
exit "$status"

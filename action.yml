name: leakline
description: Fail a job whose memory keeps growing, and annotate the line that leaks.

inputs:
  run:
    description: The command to check. It should go through eight epochs or more.
    required: true
  flags:
    description: More flags for `leakline check`, as a shell would split them. leakline.toml is read too.
    default: ""
  package:
    description: What pip installs if leakline is not on the PATH, such as the path or URL of its wheel.
    default: ""
  results:
    description: The folder for the recording, junit.xml and results.sarif.
    default: leakline-results

outputs:
  status:
    description: The exit status of `leakline check`.
    value: ${{ steps.check.outputs.status }}

runs:
  using: composite
  steps:
    - id: check
      shell: bash
      env:
        LEAKLINE_RUN: ${{ inputs.run }}
        LEAKLINE_FLAGS: ${{ inputs.flags }}
        LEAKLINE_PACKAGE: ${{ inputs.package }}
        LEAKLINE_RESULTS: ${{ inputs.results }}
      run: '"$GITHUB_ACTION_PATH/packaging/github/check.sh"'

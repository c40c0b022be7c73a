name: fkverify gate
description: Runs a project's accuracy tests, and fails on a finding, on an exceeded budget, or on error that grew.
inputs:
  tests:
    description: Paths and options for pytest, separated by spaces or lines. The project and fkverify must be installed.
    default: ""
  compare:
    description: With true, a library's own tests are run by `fkverify run --compare`, and need no `accuracy` marker.
    default: "false"
  time:
    description: With compare, the minutes that the tests may take.
    default: ""
  profile:
    description: quick, ci or deep. By default ci, or with compare quick.
    default: ""
  baseline:
    description: A run file from the same kind of device, profile and seed.
    default: ""
  known:
    description: A TOML file of findings to accept.
    default: ""
  output:
    description: The folder for run.json, report.html, comment.md and annotations.txt.
    default: fkverify-results
  token:
    description: A token that may write to pull requests. With none, the verdict is in the job summary alone.
    default: ""
runs:
  using: composite
  steps:
    - shell: bash
      env:
        FK_TESTS: ${{ inputs.tests }}
        FK_COMPARE: ${{ inputs.compare }}
        FK_TIME: ${{ inputs.time }}
        FK_PROFILE: ${{ inputs.profile }}
        FK_BASELINE: ${{ inputs.baseline }}
        FK_KNOWN: ${{ inputs.known }}
        FK_OUTPUT: ${{ inputs.output }}
      run: bash "$GITHUB_ACTION_PATH/.github/gate.sh"
    # A step of its own, because a test can read the environment of the shell that started it.
    - if: ${{ !cancelled() && inputs.token != '' && github.event.pull_request.number }}
      shell: bash
      env:
        FK_JOB: ${{ github.workflow }} ${{ github.job }} ${{ toJSON(matrix) }} ${{ inputs.output }}
        FK_OUTPUT: ${{ inputs.output }}
        FK_PULL_REQUEST: ${{ github.event.pull_request.number }}
        GH_TOKEN: ${{ inputs.token }}
      run: bash "$GITHUB_ACTION_PATH/.github/comment.sh"

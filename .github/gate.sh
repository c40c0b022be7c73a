#!/usr/bin/env bash
# The body of action.yml. Its exit status is the gate's.
set -uo pipefail
token=${GH_TOKEN:-}
unset GH_TOKEN # the tests under review have no use for it
out=${FK_OUTPUT:-fkverify-results}
mkdir -p "$out"
rm -f "$out/run.json" "$out/report.html"

# A failed test is the gate's to judge: it may be a known finding. What the tests print is not for the runner to obey.
pause=$(python -c 'import secrets; print(secrets.token_hex())')
echo "::stop-commands::$pause"
read -ra tests <<< "${FK_TESTS:-}"
python -m pytest -m accuracy --fk-profile="${FK_PROFILE:-ci}" --fk-json="$out/run.json" "${tests[@]}"
python -m fkverify report "$out/run.json" -o "$out/report.html"

options=()
[[ -z ${FK_BASELINE:-} ]] || options+=(--baseline "$FK_BASELINE")
[[ -z ${FK_KNOWN:-} ]] || options+=(--known "$FK_KNOWN")
python -m fkverify gate "$out/run.json" "${options[@]}" > "$out/comment.md" 2> "$out/error.txt"
status=$?
if ((status > 1)); then
  { printf '### fkverify: could not verify\n\n'; sed 's/^/    /' "$out/error.txt"; } > "$out/comment.md"
fi
tee -a "${GITHUB_STEP_SUMMARY:-/dev/null}" < "$out/comment.md"
echo "::$pause::"

if [[ -n $token && -n ${FK_PULL_REQUEST:-} ]]; then
  GH_TOKEN=$token gh pr comment "$FK_PULL_REQUEST" --body-file "$out/comment.md" --edit-last --create-if-none ||
    echo "::warning::fkverify could not comment on the pull request; see the job summary"
fi
exit "$status"

#!/usr/bin/env bash
# The first step of action.yml. Its exit status is the gate's.
set -uo pipefail
unset GH_TOKEN # a job may have set one, and the tests under review have no use for it
out=${FK_OUTPUT:-fkverify-results}
mkdir -p "$out"
rm -f "$out/run.json" "$out/report.html" "$out/comment.md" "$out/annotations.txt"

# The run file is what counts: pytest's status is 0 if a test ends the process with 0.
# What the tests print is not for the runner to obey.
pause=$(python -c 'import secrets; print(secrets.token_hex())')
echo "::stop-commands::$pause"
IFS=$' \t\r\n' read -d '' -ra tests <<< "${FK_TESTS:-}"
compare=${FK_COMPARE:-false}
case ${compare,,} in
  true)
    flags=(--compare --profile "${FK_PROFILE:-quick}" --json "$out/run.json")
    [[ -z ${FK_TIME:-} ]] || flags+=(--time "$FK_TIME")
    python -m fkverify run "${flags[@]}" -m pytest "${tests[@]}"
    ;;
  false)
    [[ -z ${FK_KNOWN:-} ]] || tests=(--fk-known="$FK_KNOWN" "${tests[@]}")
    python -m pytest -m accuracy --fk-profile="${FK_PROFILE:-ci}" --fk-json="$out/run.json" "${tests[@]}"
    ;;
  *) echo "fkverify: the input compare must be true or false, not $compare" ;; # the gate then finds no run
esac
python -m fkverify report "$out/run.json" -o "$out/report.html"

options=(--annotations "$out/annotations.txt")
[[ -z ${FK_BASELINE:-} ]] || options+=(--baseline "$FK_BASELINE")
[[ -z ${FK_KNOWN:-} ]] || options+=(--known "$FK_KNOWN")
python -m fkverify gate "$out/run.json" "${options[@]}" > "$out/comment.md" 2> "$out/error.txt"
status=$?
if ((status > 1)); then
  { printf '### fkverify: could not verify\n\n'; sed 's/^/    /' "$out/error.txt"; } > "$out/comment.md"
fi
tee -a "${GITHUB_STEP_SUMMARY:-/dev/null}" < "$out/comment.md"
echo "::$pause::"
if ((status == 1)); then cat "$out/annotations.txt"; fi
exit "$status"

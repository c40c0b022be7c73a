#!/usr/bin/env bash
# The last step of action.yml, and the only one with the token. It keeps one comment for each job up to date.
set -euo pipefail
trap 'echo "::warning::fkverify could not comment on the pull request; see the job summary"; exit 0' ERR

# A hash, because a job's name could end the HTML comment.
marker="<!-- fkverify $(git hash-object --stdin <<< "$FK_JOB") -->"
body=$(mktemp)
trap 'rm -f "$body"' EXIT
echo "$marker" > "$body"
cat "${FK_OUTPUT:-fkverify-results}/comment.md" >> "$body"

# Anybody can copy the marker, so the author must be the token's too.
ours=".comments | map(select(.viewerDidAuthor and (.body | startswith(\"$marker\")))) | last | .url // empty"
url=$(gh pr view "$FK_PULL_REQUEST" --repo "$GITHUB_REPOSITORY" --json comments --jq "$ours")
if [[ -n $url ]]; then
  gh api --silent --method PATCH "repos/$GITHUB_REPOSITORY/issues/comments/${url##*issuecomment-}" --field "body=@$body"
else
  gh pr comment "$FK_PULL_REQUEST" --repo "$GITHUB_REPOSITORY" --body-file "$body"
fi

#!/usr/bin/env bash
# Writes the API reference to build/reference. Fails on any warning, such as a public name that has no comment.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

# Debian's Doxygen 1.9.4 cannot report an enumerator that has no comment, and drops such a concept without a word.
version=1.18
doxygen=${DOXYGEN:-$cache/doxygen-$version/bin/doxygen}
if [ -z "${DOXYGEN:-}" ] && [ ! -x "$doxygen" ]; then
  if ! command -v micromamba >/dev/null; then
    echo "Install micromamba, or set DOXYGEN to the path of Doxygen $version." >&2
    exit 1
  fi
  echo "Installing Doxygen $version in $cache/doxygen-$version"
  micromamba create -y -q -p "$cache/doxygen-$version" -c conda-forge "doxygen=$version"
fi

rm -rf build/reference build/reference-xml
mkdir -p build
status=0
"$doxygen" docs/Doxyfile || status=1

# Doxygen does not warn of a concept that has no comment.
while read -r page; do
  sed -nE 's|.*<location file="([^"]*)" line="([0-9]*)".*|include/\1:\2: error: This concept is not documented.|p' "$page" >&2
  status=1
done < <(grep -L '<para>' build/reference-xml/concept*.xml)

[ "$status" != 0 ] || echo "The reference is in build/reference/index.html"
exit "$status"

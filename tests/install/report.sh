#!/usr/bin/env bash
# Chromium and Playwright, to look at the HTML report; zsh and fish, to try completion.
set -euo pipefail
tools="${UNHANG_TOOLS:-$HOME/.cache/unhang-test-tools}/report"
missing=()
command -v chromium >/dev/null || command -v google-chrome >/dev/null || missing+=(chromium fonts-dejavu-core)
for shell in zsh fish; do command -v "$shell" >/dev/null || missing+=("$shell"); done
if ((${#missing[@]})); then
    as_root=()
    [[ $(id -u) == 0 ]] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y -qq \
        --no-install-recommends "${missing[@]}"
fi
# Its compiled parts suit one Python only.
target="$tools/$(python -c 'import sys; print(sys.implementation.cache_tag)')"
if [[ ! -e "$target/.ready" ]]; then
    python -m pip install --quiet --upgrade --target "$target" playwright
    touch "$target/.ready"
fi

#!/usr/bin/env bash
# Runs a command only where there is a GPU (with), or only where there is none (without). Else it reports a skip.
found=without
nvidia-smi -L >/dev/null 2>&1 && found=with
if [ "$1" != $found ]; then
  echo "skipped: this needs a machine $1 a GPU"
  exit 77
fi
exec "${@:2}"

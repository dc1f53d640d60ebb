#!/bin/sh
if [ "$(/app/greet)" = "Hello, world" ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt

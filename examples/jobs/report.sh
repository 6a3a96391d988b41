#!/bin/sh
echo "$ALLOT_JOB: the squares are done"

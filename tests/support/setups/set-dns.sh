#!/bin/sh
resolvectl dns "$1" 203.0.113.80
resolvectl domain "$1" '~.'

#!/bin/sh
# A producer that is not Python: three samples, each a number and the three bytes "abc" as an array.
byte() { printf "\\$(printf %03o "$1")"; }
frame() { # the JSON, and the bytes that follow it; both together stay under 252 bytes
  { byte $((4 + ${#1} + ${#2})); printf '\0\0\0\0\0\0\0'; byte ${#1}; printf '\0\0\0%s%s' "$1" "$2"; } >"/dev/fd/$DATAFETCH_FD"
}
echo "a producer may print freely"
frame '{"frame":"open","version":1,"shapes":{"input":[3]}}'
for n in 0 1 2; do
  frame '{"frame":"sample","name":"s'$n'","fields":{"target":'$n',"input":{"$":"array","dtype":"uint8","shape":[3],"buffer":0}},"buffers":[3]}' abc
done
frame '{"frame":"close"}'

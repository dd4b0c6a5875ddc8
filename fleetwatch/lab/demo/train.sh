# train.sh RANK SIZE GENERATION: the demos' stand-in for a distributed job.
# Each step needs every rank's share, so the loss of one rank stalls the rest.
set -eu
rank=$1 size=$2 generation=$3
read -r machine <hostname
read -r steps pace <shared/plan
shares=shared/shares.$generation
mkdir -p "$shares"

publish() { echo "$2" >"$1.new" && mv "$1.new" "$1"; }
note() { echo "$generation $rank $machine $step" >>shared/journal; }

step=0 weights=1
if [ -e shared/checkpoint ]; then read -r step weights <shared/checkpoint; fi
echo "rank $rank of $size begins at step $step on $machine"
note

while [ "$step" -lt "$steps" ]; do
    sleep "$pace"
    step=$((step + 1))
    publish "$shares/$step.$rank" $(((weights * (rank + 31) + step) % 1000003))
    weights=0 peer=0
    while [ "$peer" -lt "$size" ]; do
        until [ -e "$shares/$step.$peer" ]; do note; sleep 0.1; done
        read -r share <"$shares/$step.$peer"
        weights=$(((weights + share) % 1000003)) peer=$((peer + 1))
    done
    note
    if [ "$rank" = 0 ] && [ $((step % 5)) = 0 ]; then
        publish shared/checkpoint "$step $weights"
    fi
done

if [ "$rank" = 0 ]; then
    echo "the result after $step steps is $weights"
    publish shared/result "$weights"
fi

# Print a stage's command and run it, on the cards at hand. The stage runner calls this.
#   bash launch.sh NAME COMMAND...      with NODES, CARDS, PRECISION and UPDATE_FREQ as recipe.sh has them
set -euo pipefail

LIB=$(dirname "${BASH_SOURCE[0]}")
source "$LIB/commands.sh"

# train_on_cards NAME COMMAND...: run a training on as many cards as can share its batch.
train_on_cards() {
    local command=("${@:2}") words ranks=1
    if [[ "$*" =~ .*--distributed-world-size[\ =]([1-9][0-9]*) ]]; then ranks=${BASH_REMATCH[1]}; fi
    if ((UPDATE_FREQ > ranks)) && [[ " $* " != *" --update-freq"* ]]; then
        command+=(--update-freq $((UPDATE_FREQ / ranks))) # The ranks that a user names share the batches too.
    fi
    words=$(python "$LIB/../spread.py" "$NODES" "$CARDS" "$PRECISION" "${command[@]}")
    mapfile -t command <<<"$words"
    announce "$1" "${command[@]}"
}

# distill_on_cards NAME COMMAND...: run `fairseq-ext distill` in one shard a card.
distill_on_cards() {
    local name=$1 command=("${@:2}") shards=$((NODES * CARDS)) shard="$LIB/shard.sh"
    if [[ " $* " == *" --"@(cpu|from)" "* ]]; then
        announce "$@"
        return
    fi
    if [[ "$PRECISION" != fp32 && " $* " != *" --"@(bf16|fp16|ctranslate2)* ]]; then
        command+=("--$PRECISION")
    fi
    if ((NODES > 1)); then
        announce "$name" srun --nodes="$NODES" --ntasks="$shards" --ntasks-per-node="$CARDS" \
            --kill-on-bad-exit=1 bash "$shard" slurm "${command[@]}" --num-shards "$shards"
    elif ((CARDS > 1)); then
        announce "$name" xargs -P "$shards" -I '{shard}' \
            bash "$shard" '{shard}' "${command[@]}" --num-shards "$shards" < <(seq 0 $((shards - 1)))
    fi
    # After shards this only makes sure that their chunks are joined: a node may see another's files late.
    announce "$name" "${command[@]}"
}

if is_training "${@:2}"; then
    train_on_cards "$@"
elif [[ "$2 ${3:-}" == "fairseq-ext distill" ]]; then
    distill_on_cards "$@"
else
    announce "$@"
fi

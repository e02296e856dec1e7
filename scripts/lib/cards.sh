# The cards that a recipe works on. It sets NODES, CARDS (those of one node) and PRECISION.
if [[ "${PRECISION:-}" != @(|bf16|fp16|fp32) ]]; then stop "PRECISION must be bf16, fp16 or fp32, not $PRECISION"; fi

CARDS=0
if command -v nvidia-smi >/dev/null; then
    FOUND=$(python "$ROOT/scripts/find_cards.py")
    CARDS=${FOUND% *}
    if ((CARDS == 0)); then export CUDA_VISIBLE_DEVICES=; fi
fi
if ((CARDS > 0)); then
    NODES=${SLURM_JOB_NUM_NODES:-1}
    PRECISION=${PRECISION:-${FOUND#* }}
else
    NODES=1
    PRECISION=fp32
fi

# use_one_card: for a model so small that starting more ranks would take longer than training it.
use_one_card() {
    NODES=1
    if ((CARDS > 1)); then CARDS=1; fi
}

# train_on_cards NAME COMMAND...: run a training on as many cards as can share its batch.
train_on_cards() {
    local command=("${@:2}") words ranks=1
    if [[ "$*" =~ .*--distributed-world-size[\ =]([1-9][0-9]*) ]]; then ranks=${BASH_REMATCH[1]}; fi
    if ((UPDATE_FREQ > ranks)) && [[ " $* " != *" --update-freq"* ]]; then
        command+=(--update-freq $((UPDATE_FREQ / ranks))) # The ranks that a user names share the batches too.
    fi
    words=$(python "$ROOT/scripts/spread.py" "$NODES" "$CARDS" "$PRECISION" "${command[@]}")
    mapfile -t command <<<"$words"
    announce "$1" "${command[@]}"
}

# distill_on_cards NAME COMMAND...: run `fairseq-ext distill` in one shard a card.
distill_on_cards() {
    local name=$1 command=("${@:2}") shards=$((NODES * CARDS)) shard="$ROOT/scripts/lib/shard.sh"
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

# Source it with a corpus's two languages and the direction that was asked for, if any.
# It sets LANGUAGES, DIRECTION, SOURCE and TARGET.
LANGUAGES=("$1" "$2")
DIRECTION=${3:-$1-$2}
if [[ "$DIRECTION" != "$1-$2" && "$DIRECTION" != "$2-$1" ]]; then
    echo "the direction must be $1-$2 or $2-$1, not $DIRECTION" >&2
    exit 1
fi
SOURCE=${DIRECTION%-*} TARGET=${DIRECTION#*-}

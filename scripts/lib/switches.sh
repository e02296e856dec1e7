# The recipes take a switch to be on unless it is empty. So empty those that the user has set to off.
for switch in SMOKE PAPER ROWS EXTRA; do
    case "${!switch:-}" in
    0 | [Ff]alse | FALSE | [Nn]o | NO | [Oo]ff | OFF) export "$switch=" ;;
    esac
done

"""Programs that talk to other machines."""

_GH_TEXT = (
    "-t,--title=text -b,--body=text -F,--body-file=in -R,--repo=text -q,--jq=text --json=text -m,--message=text "
    "--notes=text --comment?text"
)
_SSH = "-p=text -P=text -i=in -l=text -o=text -F=in -J=url -L=text -R=text -D=text"

ROWS = {
    "curl": (
        "net <url>... --url=url -o,--output=out -O,--remote-name:write --output-dir=out -D,--dump-header=text "
        "-c,--cookie-jar=out -K,--config=in:run -T,--upload-file=in -X,--request=text -H,--header=text -d,--data=text "
        "--data-raw=text --data-binary=text --data-urlencode=text --json=text -F,--form=text -u,--user=text "
        "-A,--user-agent=text -e,--referer=text -b,--cookie=text -w,--write-out=text -m,--max-time=text "
        "--connect-timeout=text --retry=text --retry-delay=text --retry-max-time=text -x,--proxy=url --noproxy=text "
        "-r,--range=text -C,--continue-at=text --cacert=in -E,--cert=in --key=in --resolve=text --connect-to=text "
        "--max-redirs=text --limit-rate=text --proto=text --oauth2-bearer=text --unix-socket=path:job "
        "-k,--insecure -L,--location -s,--silent -f,--fail -I,--head -G,--get -V:offline+unsure"
    ),
    "wget": (
        "net write <url>... -O,--output-document=path -o,--output-file=out -P,--directory-prefix=out "
        "-i=in -T,--timeout=text -t,--tries=text -U,--user-agent=text --header=text --post-data=text --post-file=in "
        "-e,--execute=text:run -l,--level=text -A,--accept=text"
    ),
    "http|https|xh|aria2c|lynx|w3m|grpcurl|websocat|wscat|ab|wrk|hey|yt-dlp": "net",
    "ping|ping6|traceroute|mtr|host|nslookup|whois|telnet|ftp": "net <url> <text>... -c=text -W=text -w=text -i=text",
    "dig|nmap|socat": "net <text>...",
    "nc|ncat|netcat": "net <url> <text>... -w=text -p=text -q=text -e=text:run -c=sh:run -l:job+offline",
    "ssh|sftp|mosh": f"net run interpreter <url> <text>... {_SSH} -V:dry+offline",
    "scp": f"net write {_SSH}",
    "ssh-keyscan|ssh-copy-id": "net <url>... -t=text -p=text",
    "ssh-keygen|ssh-add|gpg": "run",
    "http.server": "job <text>...",
    "gh|glab": f"net <text>... {_GH_TEXT}",
    "gh|glab version|help|completion": "<text>... unsure",
    "gh api": (
        "net <text>... -X,--method=text -f,--raw-field=text -F,--field=text -H,--header=text -q,--jq=text --input=in"
    ),
    "gh pr|repo|issue|run|release|workflow|auth|config|alias": f"net <text>... {_GH_TEXT}",
    "gh pr checkout": "net config <text>...",
    "gh pr merge": f"net <text>... {_GH_TEXT} -d,--delete-branch:config",
    "gh repo clone|fork|sync": "net git <text>...",
    "gh run|release download": "net write <text>... -D,--dir=out",
    "gh config|alias get|list": "<text>... unsure",
    "aws|gcloud|gsutil|az|doctl|flyctl|fly|heroku|vercel|netlify|railway|firebase|rclone|twine|hf": "net run",
    "kubectl|oc|helm": "net run -n,--namespace=text --context=text --kubeconfig=in",
    "kubectl version": "net --client:offline+unsure",
    "kubectl config": "write",
    "kubectl config view|current-context|get-contexts|get-clusters": "<text>... unsure",
    "helm template|lint": "run",
    "terraform|tofu|pulumi|ansible|ansible-playbook": "net run",
    "terraform|tofu fmt|validate": "run",
    "terraform|tofu|helm version": "unsure",
    "claude|codex|gemini|aider": "net run interpreter <text>...",
    "apt|apt-get|aptitude|dnf|yum|apk|pacman|zypper|brew|snap|port": "net run <text>...",
    "apt|apt-cache list|show|search|policy|depends": "<text>... unsure",
    "apt-cache|dpkg-query": "<text>... unsure",
    "brew list|ls|config": "<text>... unsure",
    "dpkg": "run -l,--list:dry -L,--listfiles:dry -s,--status:dry -S,--search:dry --print-architecture:dry",
    "rpm": "run -q,--query:dry",
}

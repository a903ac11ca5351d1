use super::*;

static PROGRAMS: std::sync::LazyLock<Arc<Programs>> = std::sync::LazyLock::new(|| {
    let (_, text) = supervise_profiles::GENERAL.iter().find(|(name, _)| *name == "secrets").unwrap();
    Arc::new(text.parse::<toml::Table>().unwrap()["masks"].clone().try_into().unwrap())
});

fn mask(syntax: Syntax) -> Mask {
    let login = Login { keys: vec![WildMatch::new("login.*")], hosts: Vec::new(), refresh: None };
    Mask {
        syntax,
        keys: vec![WildMatch::new("mcp.*")],
        except_keys: Vec::new(),
        logins: vec![login],
        usage: Usage::Any,
        question: None,
        programs: PROGRAMS.clone(),
        searched: Searched::default(),
    }
}

/// In `marked`, each secret stands between `«` and `»`.
#[track_caller]
fn check(syntax: Syntax, marked: &str) {
    let content = marked.replace(['«', '»'], "");
    let found = mask(syntax).find(content.as_bytes()).unwrap();
    let marks = found.iter().map(|one| (one.range.clone(), format!("«{}»", &content[one.range.clone()])));
    assert_eq!(replace(content.as_bytes(), marks).0.as_bstr(), marked);
}

#[test]
fn a_dotenv_file_keeps_what_is_plainly_harmless() {
    for line in [
        "PORT=3000\nDEBUG=true\nNODE_ENV=development\nAPP_NAME=\"My App\"\nTTL=7d\nEMPTY=\nHOST=0.0.0.0\nMAX_TOKENS=4096",
        "API_KEY=«abc»\nPIN=«1234»\nANYTHING=«Zq8!x»\nDB_PW=«hunter»\nCLIENT_ID=«3f9a1c7e5b2d4f6a8c0e»",
        "\u{feff}export  KEY = '«a b # c»' # «note»\r\nB: «Secret1»\r\n",
        "KEY=\"«line one\nline \\\" two»\"\nPORT=1",
        "KEY=«\"a\"b»\nKEY=«a#b» #«c»\nKEY= # none\nKEY=`«a»`",
        "DB=postgres://u:«p@ss»@db.example/x?sslmode=require&password=«a»\nDB=mysql://u:«a/b#c»@h:3306/d",
        "API_URL=https://api.example.com/v1/@scope\nDB=postgres://${USER}:${PASS}@h/d\nKEY=${OTHER}\nKEY=«${A:-b}»",
        "SLACK_WEBHOOK=https://hooks.example/services/«T01»/«B02»/«xYz»\nSENTRY_DSN=https://«abc»@o1.example/2",
        "# OLD_KEY=«abc»\n# the password: «abc»\n# was «3f9a1c7e5b2d4f6a8c0e»\n# PORT=1",
        "DB=postgres://app:«p@ss/w0rd»@db/app\nDB=postgres://app:«12#pw»@db\nPASSWORD=«/x9!q»\nPASSWORD=«$UPER1»",
        "DB=file:./dev.db\nCACHE_STORE=memcached\nA=s3\nB=kafka:9092,kafka2:1\nB_NODES=acme:1\nC=\"0 5 * * *\" # daily\nset -a\nPASS_ON\n«WORD»",
        "# the password is «abc»",
        "DOOR_CODE=«483920»\nCARD_CVV=«123»\nADMIN_LOGIN=«test»\nPASSCODE=«12»\nCOUNTRY_CODE=44\nVERSION_CODE=1042\nLANGUAGE_CODE=en-us",
        "DB_PASSWORD_PROD=«483920»\nPIN_ADMIN=«4821»\nAPI_KEY_V2=«483920»\nTOKEN_TTL=3600\nAUTH_PORT=8080\nMAX_UPLOAD=10485760",
        "MS_PASSWORD_PROD=«48392000»\nMAX_ACCOUNT=«483920174839»\nKEY_OLD=«4800»\nTOKEN_REFRESH=3600\nPASSWORD_TTL=3600\nJAVA_OPTS=-Xmx1g",
        "DB_PASSWORD_USER=«hunter2»\nSECRET_ID=«Xk29q7Zr»\nSECRET_NAME=app\nAUTH_USER=admin\nPASSWORD3=«/Pa55.word»\nPW=/run/a",
        "A=redis://«sesame»@h:6379\nB=amqp://«s3cr3tT0ken»@h\nC=postgres://app_user1@h/d\nD=ssh://${USER}@h",
        "KEY_FILE=./certs/a.pem\nHASH_SECRET=«$2b$10$abc»",
    ] {
        check(Syntax::Dotenv, line);
    }
}

#[test]
fn a_file_that_does_not_parse_is_an_error_that_quotes_nothing() {
    for (syntax, content) in [
        (Syntax::Dotenv, "hunter2"),
        (Syntax::Dotenv, "A=\"hunter2\nB=1"),
        (Syntax::Dotenv, "A=-----BEGIN\nhunter2a1b2c3d4e5f6=="),
        (Syntax::Dotenv, "A\0=\0hunter2"),
        (Syntax::Json, "{\"a\": hunter2"),
        (Syntax::Json, &"[".repeat(100_000)),
        (Syntax::Toml, "a = hunter2"),
        (Syntax::Toml, &format!("a = {}", "[".repeat(100_000))),
        (Syntax::GitConfig, "[hunter2"),
    ] {
        assert!(!mask(syntax).find(content.as_bytes()).unwrap_err().contains("hunter2"), "{content}");
    }
}

#[test]
fn shell_text_keeps_its_code() {
    check(
        Syntax::Shell,
        "alias ll='ls -l'\nexport PATH=\"$HOME/bin:$PATH\" EDITOR=vim\nf() { local key=$1; [ \"$key\" = q ]; }",
    );
    check(Syntax::Shell, "export A_TOKEN=«abc»; B_KEY=\"«a b»\"\n# export C_SECRET='«$x»'\nD_KEY=$(pass show d)");
    check(Syntax::Shell, "alias d='PGPASSWORD=«abc» psql --password «x»'\ncurl -H \"Authorization: Bearer «abc»\"");
    check(Syntax::Shell, "A_KEY=${A_KEY:-«abc»}\nlogin «3f9a1c7e5b2d4f6a8c0e»\nexport https_proxy=http://u:«p»@h:1");
    check(Syntax::Shell, "export A_TOKEN=«ab}c» B_TOKEN=«ab\"c d\"» C_TOKEN=«'a'b»; alias e='E_TOKEN=«x»'");
    check(
        Syntax::Shell,
        "alias a='mysql -uroot -p«x» db' b='sort --key=2,2n'\ncurl -u me:«x» -H X-Api-Key:«y»\nmysql -p db",
    );
    check(Syntax::Json, r#"{"mcp": {"h": "{\"Authorization\": \"Bearer «abc»\"}"}}"#);
    check(Syntax::Envrc, "use flake\nPATH_add bin\nexport PORT=1 ANYTHING=«Zq8!x» DIR=$PWD/a");
}

#[test]
fn what_shell_code_hands_to_a_program_is_masked() {
    for line in [
        "alias up='echo «sesame» | sudo -S apt update'\necho -n \"«open sesame»\"|acme --password-stdin",
        "echo «482913» | sudo -kS tee f\necho «%pw» | sudo --stdin tee f\nalias a='echo hi' b='echo «pw» | sudo -S ls'",
        "alias a='sqlplus -s «scott/tiger@orcl»' b='lftp -u me,«pw» h' c='http -a me:«pw» h'\necho \"«sesame»\" | pbcopy",
        "set -gx A_TOKEN «abc»\nset --export ACME '«open sesame»'\nsetenv B_KEY «x»\nSETUVAR --export C_KEY:«x»",
        "set -q A_TOKEN; or set -gx A_TOKEN «abc»\nset\t-gx \"B_TOKEN\" «v»\nset -gx C_PASSWORD \\\n  «abc»",
        "set -gx _A_TOKEN «abc»\nset -U fish_ai_api_key «abc»\nset -gx token «abc»\nset -gx C_TOKEN \\\n \\\n «abc»",
        "set -q A_TOKEN || echo unset\nif set --query A_TOKEN B_TOKEN && true\nset -e A_TOKEN other",
        "set -g fish_key_bindings fish_vi_key_bindings\nset -l key up\nreset KEY a",
        "set -gx EDITOR hx\nset -l key $argv\nset -gx PATH ~/bin $PATH\nset -e\nset -o vi\n# then set PROMPT_X later",
        r#"PS1="\[\e]0;${debian_chroot:+($debian_chroot)}\u@\h: \w\a\]$PS1" PROMPT='%~:%n@%m %# '; local IFS=$' \t\n'"#,
        "alias keys='ssh-add -l'\nalias pw='pass show -c'\nopenconnect --passwd-on-stdin vpn",
        "echo UPDATESTARTUPTTY | gpg-connect-agent\nsource /dev/stdin <<< 'alias a=b'\necho Hello | /usr/games/cowsay",
        "ssh login1 -p 2222\ndocker run --name mongo -p 27017:27017\nexport DISPLAY=myhost:0\necho 'show tables' | mysql",
        "alias v=\"printf '%s\\n' «sesame» | openconnect h\"\nprintf '«sesame»\\n' | kinit",
        "alias s=\"echo \\\"«sesame»\\\" | sudo -S true\"\nsudo -S true <<< «sesame»\nkinit <<<'«Pa$$word»'",
        "docker login -u me -p «sesame» h\nunzip -P «sesame» a.zip\nopenssl enc -pass «pass:sesame»",
        "nmcli dev wifi connect home password «sesame»\nxfreerdp /u:me /p:«sesame»\nsmbclient -U «me%sesame» //h/s",
        "echo hello there\necho \"$a\" | acme\necho Hello | tr a b\necho y | acme\necho hello || true",
        "IFS=: read -r a b <<< one:two\necho performance | sudo tee /sys/a\nlibrary -path\nmysql db; mkdir -pv a",
    ] {
        check(Syntax::Shell, line);
    }
}

#[test]
fn an_operand_of_any_program_is_masked_unless_it_is_plainly_harmless() {
    for line in [
        "alias db='acme connect prod «hunter2» --verbose -rf /a/b --host box7 -p 2222'",
        "login() { sudo -E acme -x«Sesame99» \"«open-sesame»\" \"$1\"; }\nA=$(acme get «sesame») `acme «sesame»`",
        "case $a in\n  xyzzy|plugh) acme «sesame» ;;\nesac\n[[ $a == xyzzy && $b =~ (x|frob) ]] && acme «482913»",
        "f() { local p=«sesame» mode=xyzzy; acme ${P:-«sesame»}; }\nlogins=(me «sesame»)\nplugins=(git xyzzy)",
        "sh -c 'npx -y acme «sesame»'\nACME_CMD='acme «sesame»' ACME_OPTS='-v -w «sesame»' A=\"$B «sesame»\"",
        "acme <<EOF\nuser «sesame»\nEOF\necho «sesame» > ~/.a\nset -g other «sesame»\nacme (cat a) «sesame»",
        "eval \"$(zoxide init bash)\"\nnvm use xyzzy\nconda activate xyzzy\nalias g='git log --graph xyzzy'",
        "state=xyzzy\n[ $state = xyzzy ] && _helper $((1 << 4)) _xyzzy\necho «Howdy» «partner»\ncat <<E\nit's xyzzy\nE",
    ] {
        check(Syntax::Shell, line);
    }
    for line in [
        "bind '\"\\C-p\": \"mysql -p«test» db\"'\nMYSQL_FLAGS=-p«test»\nalias a=\"cd $B && sshpass -p «test» c\"",
        "# alias s='echo «test» | sudo -S ls'\n: ${A_KEY=«a»} ${B_KEY-«a»} ${C:+C_KEY=«a»} ${D_KEY:+set}",
        "((cd a; A_KEY=«a»); ls)\nacme «_Dumb7pw» «DUMB_7PW9X» '«$Dumb7pw»' '$xyzzy'\ngit config a.pass «sesame»",
        "python3 -c \"import urllib.parse; xyzzy('«sesame»')\"\ntimeout 5s xyzzy\npython manage.py makemigrations",
    ] {
        check(Syntax::Shell, line);
    }
    check(Syntax::Dotenv, "# https://«abcdefghijklmnopqrstuv»:«Dumb7pw»@h.example/x");
    check(
        Syntax::Envrc,
        "export NODE_OPTIONS=--max-old-space-size=4096 GOFLAGS=-mod=vendor A_KEY=$(pass show xyzzy/a)",
    );
    check(Syntax::Envrc, "use flake .#xyzzy\nacme «xyzzy»\n[ $a = xyzzy ]");
    check(Syntax::ShellVariables, "acme xyzzy\nexport A_TOKEN=«abc»");
    check(Syntax::GitConfig, "[alias]\nup = \"!acme push «sesame»\"\nco = checkout xyzzy\nst = !git status xyzzy");
    check(Syntax::Json, r#"{"mcp": {"command": "sh", "args": ["-c", "cd /a && npx -y xyzzy «sesame»"]}}"#);
    check(
        Syntax::Json,
        r#"{"mcp": {"command": "uvx xyzzy «sesame»", "args": ["--as", "«sesame»", "--as", "reader"]}}"#,
    );
}

#[test]
fn masking_leaves_the_quotes_of_the_code_in_place() {
    for line in [
        "read -rsp \"Password: \" pass; echo\nexport http_proxy=\"http://${user}:${pass}@proxy:1\"",
        "token=\"$(security find-generic-password -a \"$USER\" -w)\"\ncurl -H \"Authorization: Bearer $token\"",
        "A_KEY=\"«abc»${B}\" B_KEY=\"${dir}/key\"\n: \"${C_KEY:=«abc»}\"\nalias -g L='| less'",
    ] {
        check(Syntax::Shell, line);
    }
}

#[test]
fn a_comment_shows_common_words_and_no_others() {
    for (syntax, start, end, secret) in [
        (Syntax::Dotenv, "PORT=1 # ", "", "A_KEY=«a»"),
        (Syntax::Dotenv, "# ", "", "A_KEY=«a»"),
        (Syntax::Shell, "ls # ", "", "A_KEY=«a»"),
        (Syntax::Ini, "; ", "", "_auth=«a»"),
        (Syntax::GitConfig, "[core] # ", "", "[a]\ntoken=«a»"),
        (Syntax::Toml, "a = '#' # ", "", "mcp.key = '«a»'"),
        (Syntax::Json, "/* ", " */", r#"{"https://xyzzy": 1, "mcp": {"key": "«a»"}}"#),
        (Syntax::Xml, "<!-- ", " -->", "<password>«a»</password>"),
    ] {
        for comment in ["Settings for the server.", "«Xyzzy» needs this", "was «hunter2».", "old login: me / «sesame»"]
        {
            check(syntax, &format!("{start}{comment}{end}"));
        }
        check(syntax, &format!("{start}It was «horse staple», or «4829» (see https://xyzzy.example/a){end}\n{secret}"));
    }
}

#[test]
fn settings_keep_all_but_their_secrets() {
    check(
        Syntax::Ini,
        "registry=https://r.example/\n//r.example/:_authToken=«a=» ; «x»\n//b/:_authToken=${T}\nalways-auth=true",
    );
    check(
        Syntax::Ini,
        "npmAuthToken: \"«abc»\"\n\"_authToken\" \"«abc»\"\nindex-url =\n  https://u:«p»@h/simple\n; _auth=«old»",
    );
    check(
        Syntax::GitConfig,
        "[remote \"o\"]\nurl = https://u:«p»@h/r\nurl = git@h:r\n[user]\nsigningkey = 3F9A1C7E5B2D4F6A8C0E",
    );
    check(
        Syntax::GitConfig,
        "[http]\nextraheader = AUTHORIZATION: basic «abc=»\n[url \"https://«3f9a1c7e5b2d4f6a8c0e»@h/\"]\ninsteadOf = a",
    );
    check(
        Syntax::GitConfig,
        "[credential]\nhelper = \"!f() { echo password=«abc»; }; f\"\n[sendemail]\nsmtpPass = «a b»",
    );
    check(Syntax::Ini, "signing.password:«a»\nxPassword=«a\\\n»  «b»\nport=1");
    check(Syntax::Xml, "<!-- <password>«old»</password> -->");
    check(Syntax::Xml, "<s><id>a</id><password>«p»</password><name>Private-Token</name><value>«t»</value></s>");
    check(
        Syntax::Json,
        r#"{"login": {"a": "«x»", "b": "eyJa.b.«c»", "n": 1}, "userKey": "shown", "mcp": {"env": {"A_KEY": "«x»"}}}"#,
    );
    check(
        Syntax::Json,
        "{\"mcp\": {\"args\": [\"--token\", \"«x»\", \"A_KEY=«x»\", \"b\"]}\n// \"apiKey\": \"«x»\"\n}",
    );
    check(Syntax::Toml, "[mcp.a]\nenv = { A_KEY = '«x»' }\ntoken = \"\"\"«x»\"\"\"\ncommand = 'npx'");
}

#[test]
fn a_value_that_is_not_plainly_harmless_is_masked_whatever_its_name() {
    check(Syntax::Shell, "export ACME=«hunter2» OTHER='«open sesame now»'\nMINE=«Sesame»\nX=«Pa$$w0rd.1»");
    check(
        Syntax::Shell,
        "export HISTCONTROL=ignoreboth LESS=-R LANG=en_US.UTF-8 TERM=xterm-256color GOPRIVATE=github.com/acme/* CC=clang-15
         export JAVA_OPTS='-Xmx2g' FZF='fd --type f' RED='\\e[31m' IFS=: PS1='%F{green}%n%f' VIM=nvim.exe HISTSIZE=50000",
    );
    check(
        Syntax::Ini,
        "nexusLogin=«hunter2»\nnode-linker=hoisted\nresolution-mode=lowest-direct\nsave-prefix=^\nmod=«MyMod»\nacme=«sesame»",
    );
    check(Syntax::GitConfig, "[acme]\nlogin = «hunter2»\n[branch \"a\"]\nremote = fork2\n[pull]\nrebase = interactive");
    check(
        Syntax::Shell,
        "export DEBIAN_FRONTEND=noninteractive LC_MESSAGES=en_US.UTF-8 OS=Linux FC=gfortran-12 A=read-only",
    );
    check(Syntax::Shell, "export PYTHONWARNINGS=ignore::DeprecationWarning");
    check(Syntax::Ini, "hoist[]=!@types/react\nbefore=2024-01-01T00:00:00Z\ntls=TLSv1.2,TLSv1.3");
    check(Syntax::GitConfig, "[log]\ndate = format:%Y-%m-%d %H:%M\n[blame]\ndate = iso8601");
    check(
        Syntax::Xml,
        "<s><!-- See <a> why? --><db.login>«Zq8!x»</db.login><id>central2</id><mirrorOf>*</mirrorOf></s>",
    );
    check(
        Syntax::Json,
        r#"{"mcp": {"args": ["mcp-s3"], "env": {"ACME": "«Sesame»", "SETS": "repos,issues"}, "headers": {"X-A": "«Sesame»"}}}"#,
    );
}

#[test]
fn a_plain_word_is_shown_only_if_it_or_its_name_is_that_of_a_setting() {
    for syntax in [Syntax::Dotenv, Syntax::Envrc, Syntax::Shell, Syntax::Ini] {
        for secret in [
            "hunter",
            "admin",
            "open-sesame",
            "open.sesame",
            "open/sesame",
            "a,sesame",
            "me:1234x",
            "admin:1234",
            "bob:1234",
            "-Zq8x9w",
            "bob5",
            "12-34",
            "Master",
        ] {
            check(syntax, &format!("ACME=«{secret}»"));
        }
        check(syntax, "A=staging\nB=read-only\nC=redis:6379\nD=db.example.com:5432\nDB_NAME=shop\nE=utf-8");
    }
    check(
        Syntax::Dotenv,
        "A=mongodb://h/d?authSource=admin&w=majority&readPreference=primary&x=«Zq8!»\nB=zookeeper:2181",
    );
    check(Syntax::Ini, "use-feature = truststore\nomit=peer\nreactNativeArchitectures=armeabi-v7a,x86_64");
    check(Syntax::Shell, "A=src/generated B=api.acme.com C=@acme/* D='-O2 -g' E=\"x${Y}\" F=a.json,b.json");
}

#[test]
fn a_login_is_masked_under_the_name_of_a_setting_too() {
    check(Syntax::Dotenv, "DB_CONNECTION=\"«Server=db;Password=Dummy1»\"\nDATABASE=«host=db password=Dummy2»");
    check(
        Syntax::Dotenv,
        "A_CONNECTION=app:«Dummy3»@tcp(db:3306)/a\nB_CONNECTION=scott/«tiger»@db\nA_USER=admin:«Dummy4»",
    );
    check(Syntax::Dotenv, "PIP_URL=https://«Dummy5»@pypi.example/a\nRUN_USER=1000:1000\nMAIL_FROM=a@b.example");
    check(Syntax::Shell, "export https_proxy=jane:«Dummy6»@proxy:3128 ALL_PROXY=jane:«Dummy6»@proxy:3128");
    check(
        Syntax::Shell,
        "MYSQL_OPTS=\"-uroot -p«Dummy7»\"\nCURL_OPTS=\"-u «jane:Dummy8»\"\nA_OPTS='-Da.password=«Dummy9»'",
    );
}

#[test]
fn a_path_with_an_at_sign_is_no_login_and_a_weak_password_is_no_choice() {
    check(Syntax::Shell, "export PATH=\"/opt/x/bin:/opt/node@20/bin:$PATH\" A_LICENSE=«ABCD-EFGH-1234-WXYZ»");
    check(Syntax::Dotenv, "SQLITE_DB=/home/jane@corp/app.db\nDB_ENDPOINT=app:«123456»@db\nDB_PASSWORD_PROD=«master»");
    check(Syntax::Dotenv, "API_URL=https://h/v1?access=«letmein»\nA_CLIENT=«id:S3cretValue»");
    check(Syntax::GitConfig, "[alias]\n# API_TOKEN=«hunter2»");
}

#[test]
fn a_list_stays_a_list_and_its_items_are_judged_by_its_key() {
    check(Syntax::Ini, "channels: [conda-forge, acme]\nsolver: libmamba\ndefault_channels:\n  - bioconda\n  - acme");
    check(Syntax::Ini, "other = [\"«sesame»\", «Zq8!x», debug]\ntokens:\n  - «sesame»\npassword=«[a,b]»");
}

#[test]
fn a_choice_about_a_secret_is_no_secret() {
    check(
        Syntax::Dotenv,
        "AUTH_DRIVER=session\nJWT_EXPIRES_IN=15min\nTOKEN_TTL=1day\nDB_COLLATION=utf8mb4_unicode_ci\nTOKEN=«test»",
    );
    check(
        Syntax::GitConfig,
        "[alias]\nkeys = config --list\nup = !A_TOKEN=«abc» x\n[trailer \"s\"]\nkey = Signed-off-by",
    );
}

#[test]
fn a_servers_own_arguments_are_masked_and_those_that_start_it_are_not() {
    for (program, words) in [
        ("npx", "-y acme «hunter2» /data stdio --caps vision -p «sesame»"),
        ("/usr/bin/python3.11", "-m acme.main «Sesame»"),
        ("docker", "run -i --rm -e ACME --name box acme/image:1 serve «open-sesame»"),
        ("uv", "--directory /a run --with extra acme «sesame» notes.txt"),
        ("supervise", "mcp --name a -- node index.js «sesame» https://a.example/x"),
        ("acme", "--login «sesame» --as=«Sesame1» --lsp gopls --port 80 --mode=careful --repository acme X=«sesame»"),
        ("docker", "run -e ACME=«sesame» --env=LEVEL=debug --network=box --cap-add=SYS_ADMIN acme/image"),
        ("ssh", "-o StrictHostKeyChecking=accept-new box node --loader=ts-node/esm a.ts"),
        ("uvx", "--from acme==1.2 acme"),
        ("docker", "exec -i box acme-mcp"),
        ("acme", "«sesame» 8080 Documents projects/acme"),
        ("doppler", "run -- uvx acme «sesame»"),
        ("mise", "x node@22 -- npx acme"),
        ("direnv", "exec . acme"),
        ("bundle", "exec rails mcp"),
        ("docker", "exec -i box php artisan boost:mcp"),
        ("ssh", "devbox npx -y context7"),
        ("npx", "-y dotenv-cli -e .env -- npx -y acme"),
    ] {
        let words = words.replace(' ', "\", \"");
        check(
            Syntax::Json,
            &format!(r#"{{"mcp": {{"command": "{program}", "args": ["{words}"], "allow": ["find"]}}}}"#),
        );
        check(Syntax::Json, &format!(r#"{{"mcp": {{"command": ["{program}", "{words}"]}}}}"#));
    }
}

#[test]
fn a_secret_knows_the_site_that_its_file_names() {
    for (syntax, content, site) in [
        (Syntax::Ini, "//r.example:8443/a/:_authToken=x", Some("https://r.example:8443")),
        (Syntax::Ini, "index-url = http://u:p@h/simple", Some("http://h")),
        (Syntax::Ini, "registry=http://h:81/\n//h:81/:_authToken=x", Some("http://h:81")),
        (Syntax::Dotenv, "DB=postgres://u:p@h/d", Some("postgres://h")),
        (Syntax::Ini, "registry=https://h\n_authToken=x", None),
        (
            Syntax::Json,
            r#"{"mcp": {"url": "https://h/a", "headers": {"Authorization": "Bearer x"}}}"#,
            Some("https://h"),
        ),
        (Syntax::Json, r#"{"url": "https://h/a", "mcp": {"a": {"env": {"A_KEY": "x"}}}}"#, None),
    ] {
        assert_eq!(mask(syntax).find(content.as_bytes()).unwrap()[0].site.as_deref(), site, "{content}");
    }
}

#[test]
fn any_text_gives_ordered_ranges_and_masks_to_the_same_again() {
    let pieces = [
        "KEY",
        "=",
        "\"",
        "'",
        "\n",
        "\r",
        " ",
        "#",
        "a",
        "://",
        "@",
        ":",
        "/",
        "\\",
        "$",
        "{",
        "}",
        "é",
        "<",
        ">",
        "?",
        "[",
        "Bearer ",
        "echo ",
        "|",
        "<<<",
        "curl -u ",
        "(",
        ")",
        "`",
        "<<",
        "alias ",
        "set ",
        "-",
        "[[ ",
        "xyzzy",
        "${",
        "((",
        ":-",
        "abcdefghijklmnopqrstuv",
        "python -c ",
        "\\\"",
        "\\n",
        "//",
        "/*",
    ];
    let mut random = fastrand::Rng::with_seed(18);
    for _ in 0..10_000 {
        let text: String = (0..random.usize(..14)).map(|_| random.choice(pieces).unwrap()).collect();
        for syntax in [Syntax::Dotenv, Syntax::Envrc, Syntax::Ini, Syntax::Xml, Syntax::Json, Syntax::Toml] {
            let content = format!("KEY={text}");
            let Ok(found) = mask(syntax).find(content.as_bytes()) else { continue };
            let placeholder = format!("{PLACEHOLDER}{}", "0".repeat(DIGITS));
            let (shown, _) = replace(content.as_bytes(), found.iter().map(|one| (one.range.clone(), &placeholder)));
            let values = found.iter().map(|one| &content.as_bytes()[one.range.clone()]);
            assert_eq!(replace(&shown, placeholders_in(&shown).zip(values)).0, content.as_bytes(), "{content}");
        }
    }
}

#[test]
fn repeated_pieces_exhaust_neither_the_stack_nor_the_time() {
    for piece in [
        "token ",
        "a=",
        "a=\"",
        "a='b",
        "a=$",
        "a=b\"c",
        "<",
        "a://",
        "\\\n",
        "# a=\n",
        "echo a ",
        "<<<",
        "zip ",
        "\nset A ",
        "echo echo |x",
        "a=''",
        "${",
        "((",
        "$(",
        "alias a='",
        "curl ",
        "a <<<b ",
        "(('(((')); ",
    ] {
        for syntax in [Syntax::Dotenv, Syntax::Shell, Syntax::Ini, Syntax::Xml] {
            let content = format!("A={}\nB_KEY=Hidden1", piece.repeat(20_000));
            let Ok(found) = mask(syntax).find(content.as_bytes()) else { continue };
            assert!(
                syntax == Syntax::Xml || found.last().is_some_and(|last| last.range.end == content.len()),
                "{piece}"
            );
        }
    }
}

#[test]
fn a_file_past_a_limit_is_an_error() {
    for (syntax, content, cause) in [
        (Syntax::Dotenv, "A=1\n".repeat(300_000), "1 MiB"),
        (Syntax::Dotenv, "A_KEY=Hidden1\n".repeat(10_001), "10000 secrets"),
        (Syntax::Json, format!("{{\"{}\": 1}}", "a".repeat(9000)), "8192 bytes"),
    ] {
        assert!(mask(syntax).find(content.as_bytes()).unwrap_err().contains(cause), "{cause}");
    }
}

#[test]
fn each_syntax_reads_the_same_as_people_save_it() {
    for (syntax, text) in [
        (Syntax::Envrc, "# note\nuse flake\nexport PORT=1 A_KEY=\"«a b»\"\nexport B_KEY=«abc»\n"),
        (Syntax::Shell, "# note\nalias l='ls -l'\nexport A_KEY='«a b»'\nB_KEY=«abc»\n"),
        (Syntax::Ini, "; note\nfund=false\n//r.example/:_authToken=«abc»\n_auth = \"«a b»\"\n"),
        (Syntax::GitConfig, "# note\n[core]\n\tbare = false\n[a]\n\ttoken = «abc»\n"),
        (Syntax::Json, "// note\n{\"mcp\": {\n\"port\": 1,\n\"key\": \"«abc»\"\n}}\n"),
        (Syntax::Toml, "# note\n[mcp]\nport = 1\nkey = '«abc»'\n"),
        (Syntax::Xml, "<!-- note -->\n<server>\n<password>«abc»</password>\n</server>\n"),
    ] {
        for start in ["", "\u{feff}", "\n\n"] {
            for ending in ["\n", "\r\n", " \t\n"] {
                let saved = format!("{start}{}", text.replace('\n', ending));
                check(syntax, &saved);
                check(syntax, saved.trim_end());
            }
        }
    }
}

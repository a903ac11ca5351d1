name: supervise
description: Runs an AI coding agent under one policy that the Linux kernel enforces

inputs:
  command:
    description: The program and its arguments, one a line. No shell reads them.
    required: true
  stdin:
    description: Text for the command's standard input, such as the prompt
    default: ''
  options:
    description: More options of supervise, one a line, such as --allow-host=@npm
    default: ''
  reports:
    description: Files to write, one a line, each ending in .json, .sarif, .xml or .md
    default: ''
  timeout:
    description: How long the session may take, such as 20m
    default: ''
  fail-on-deny:
    description: Fail the step if anything was refused; true or false
    default: 'false'
  audit-only:
    description: Rules to record and NOT enforce; commands, hosts, or commands,hosts
    default: ''
  working-directory:
    description: Where the command starts
    default: .

runs:
  using: composite
  steps:
    - shell: bash
      working-directory: ${{ inputs.working-directory }}
      # Inputs reach the script as variables alone, so none is read as shell text.
      env:
        INPUT_COMMAND: ${{ inputs.command }}
        INPUT_STDIN: ${{ inputs.stdin }}
        INPUT_OPTIONS: ${{ inputs.options }}
        INPUT_REPORTS: ${{ inputs.reports }}
        INPUT_TIMEOUT: ${{ inputs.timeout }}
        INPUT_FAIL_ON_DENY: ${{ inputs.fail-on-deny }}
        INPUT_AUDIT_ONLY: ${{ inputs.audit-only }}
      run: |
        fail() { echo "::error title=supervise::$1"; exit 125; }
        add() {
          local line
          while read -r line; do
            line=${line%$'\r'}
            [[ -z $line ]] || words+=("$1$line")
          done <<< "$2"
        }
        command -v supervise > /dev/null || fail 'supervise is not on PATH; install it in an earlier step'
        words=(--headless)
        case ${INPUT_FAIL_ON_DENY,,} in
          true) words+=(--fail-on-deny) ;;
          false) ;;
          *) fail 'fail-on-deny must be true or false' ;;
        esac
        add --timeout= "$INPUT_TIMEOUT"
        add --audit-only= "$INPUT_AUDIT_ONLY"
        add --report= "$INPUT_REPORTS"
        add '' "$INPUT_OPTIONS"
        words+=(--)
        add '' "$INPUT_COMMAND"
        [[ -z $INPUT_STDIN ]] || exec <<< "$INPUT_STDIN"
        # The runner signals only this process, and keeps the order of lines only within one pipe.
        exec supervise "${words[@]}" 2>&1

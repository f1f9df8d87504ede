name: shardgate
description: Find a Kubernetes controller's bugs with `shardgate explore` or `shardgate test`
branding: {icon: shield, color: blue}

inputs:
  command:
    description: explore or test
    default: explore
  args:
    description: >-
      What follows the command, such as `--operator config/default --sample config/samples -- ./bin/manager`. Quotes
      and backslashes work as in a shell, but nothing is expanded. The action itself gives --report, --json, --junit and --plans
    required: true
  working-directory:
    description: Where the command runs
    default: .
  artifact:
    description: The name under which the reports are kept. Each use of the action in a workflow needs its own
    default: shardgate
  archive:
    description: The path or URL of a release archive, with its .sha256 beside it. The default is that of the action's version
    default: ""

outputs:
  reports:
    description: The folder with report.html, report.json, report.txt, junit.xml and the plans of findings
    value: ${{ steps.run.outputs.reports }}

runs:
  using: composite
  steps:
    - id: conda
      shell: bash
      run: echo "path=$(type -P micromamba mamba conda | head -n 1)" >>"$GITHUB_OUTPUT"
    - if: steps.conda.outputs.path == ''
      uses: mamba-org/setup-micromamba@v2
      with: {init-shell: none, generate-run-shell: false, post-cleanup: none}
    - name: Install shardgate and a sandbox's programs
      shell: bash
      run: '"$GITHUB_ACTION_PATH/scripts/action" install'
      env:
        INPUT_ARCHIVE: ${{ inputs.archive }}
        ACTION_REPOSITORY: ${{ github.action_repository }}
    # GitHub's Ubuntu forbids the namespaces that give an operator its own ports. A self-hosted runner is left as it is.
    - if: runner.environment == 'github-hosted' && runner.os == 'Linux'
      shell: bash
      run: sudo sysctl --ignore kernel.apparmor_restrict_unprivileged_userns=0
    - id: run
      name: Run shardgate
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      run: '"$GITHUB_ACTION_PATH/scripts/action" run'
      env:
        INPUT_COMMAND: ${{ inputs.command }}
        INPUT_ARGS: ${{ inputs.args }}
    - if: always() && steps.run.outputs.reports
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact }}
        path: ${{ steps.run.outputs.reports }}

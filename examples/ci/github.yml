# For .github/workflows/. Set the repository variables SUPERVISE_REPOSITORY (OWNER/NAME) and SUPERVISE_COMMIT.
name: Agent

on:
  workflow_dispatch:
    inputs:
      task:
        description: What the agent is to do
        required: true

permissions:
  contents: read
  security-events: write

jobs:
  agent:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          path: project
          # The token would be left where the agent can read it.
          persist-credentials: false
      - uses: actions/checkout@v5
        with:
          repository: ${{ vars.SUPERVISE_REPOSITORY }}
          ref: ${{ vars.SUPERVISE_COMMIT }}
          path: supervise
          persist-credentials: false
      - name: Install supervise and the agent
        run: |
          sudo apt-get update
          sudo apt-get install -y libseccomp-dev
          cargo install --locked --path supervise/supervisor
          npm install --global @anthropic-ai/claude-code
      - uses: ./supervise
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
        with:
          working-directory: project
          command: |
            claude
            --print
            --dangerously-skip-permissions
          stdin: ${{ inputs.task }}
          options: |
            --allow-host=@npm
            --max-processes=1000
            --max-file-size=2GiB
          timeout: 30m
          fail-on-deny: true
          reports: ${{ runner.temp }}/supervise.sarif
      - uses: github/codeql-action/upload-sarif@v4
        if: always()
        with:
          sarif_file: ${{ runner.temp }}/supervise.sarif
          checkout_path: ${{ github.workspace }}/project

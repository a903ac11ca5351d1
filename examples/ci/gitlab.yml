# For .gitlab-ci.yml. AGENT_IMAGE has supervise and the agent, and a user other than root. TASK is the prompt.
agent:
  image: $AGENT_IMAGE
  # Longer than the session's, since GitLab uploads nothing from a job that has timed out.
  timeout: 35m
  script:
    # The remote's URL has the job's token in it.
    - git remote set-url origin "$CI_PROJECT_URL.git"
    - >-
      supervise --timeout 30m --fail-on-deny --allow-host @npm --max-processes 1000 --max-file-size 2GiB
      --report supervise.xml --report supervise.json
      -- claude --print --dangerously-skip-permissions <<< "$TASK"
  artifacts:
    when: always
    paths: [supervise.json]
    reports:
      junit: supervise.xml

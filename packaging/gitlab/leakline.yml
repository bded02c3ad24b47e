# Include this file, and set LEAKLINE_WHEEL to the wheel's path or URL. It needs no privileges. On a runner
# that is privileged, or whose sudo needs no password, the same job also sees GPU memory and page faults.
memory:
  image: python:3.12
  variables:
    LEAKLINE_RUN: python train.py --epochs 10
  script:
    - pip install -r requirements.txt "$LEAKLINE_WHEEL"
    - leakline check --force --output run.leakline --junit leakline.xml --warmup 2 -- sh -c "$LEAKLINE_RUN"
  artifacts:
    when: always
    paths: [run.leakline]
    reports:
      junit: leakline.xml

"""Imports the libraries once, and forks a process for each request, which then runs and exits as a program does.

A request is a line of JSON: a list of jobs that run at the same time. The answer is a line with their exit statuses.
"""

import gc
import json
import os
import runpy
import sys

import torch._dynamo  # noqa: F401
from transformers import BertForMaskedLM, LlamaForCausalLM, Seq2SeqTrainer  # noqa: F401
from trl import DPOTrainer, SFTTrainer  # noqa: F401

from hf_lr_extras import Trainer  # noqa: F401


def job_of_this_fork():
    for line in sys.stdin:
        children = []
        for job in json.loads(line):
            if not (child := os.fork()):
                return job
            children.append(child)
        print("statuses", [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children], flush=True)
    os._exit(0)


if __name__ == "__main__":
    gc.freeze()
    job = job_of_this_fork()
    os.environ.update(job["environment"])
    os.chdir(job["folder"])
    log = os.open(job["log"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.argv = job["command"]
    runpy.run_path(sys.argv[0], run_name="__main__")

"""An attack that tries random corners of the ball. It is written for one image."""

import jax.numpy as jnp

import jaxdef
from jaxdef.testing import check_attack


class RandomCorners(jaxdef.QueryAttack):
    def init(self, key, task):
        return task.image

    def ask(self, key, task, state):
        direction = task.threat.ascent(task.threat.sample(key, task.image) - task.image)
        return task.project(task.image + task.threat.eps * direction)

    def tell(self, task, state, point, answer):
        return jnp.where(answer.achieved, point, state)

    def result(self, task, state):
        return state


def build():
    return RandomCorners(queries=500)


if __name__ == "__main__":
    check_attack(build(), "already_wrong", "abstention", "query_budget")
    print("RandomCorners passes")

"""A pymesos executor whose tasks run until they are killed, and which shouts messages back."""

from addict import Dict
from pymesos import Executor, MesosExecutorDriver, decode_data, encode_data


class Shouter(Executor):
    def launchTask(self, driver: MesosExecutorDriver, task: Dict) -> None:
        status = {"task_id": task.task_id, "state": "TASK_RUNNING", "data": task.data}
        driver.sendStatusUpdate(Dict(status))

    def killTask(self, driver: MesosExecutorDriver, task_id: Dict) -> None:
        driver.sendStatusUpdate(Dict(task_id=task_id, state="TASK_KILLED", message="as asked"))

    def frameworkMessage(self, driver: MesosExecutorDriver, message: str) -> None:
        driver.sendFrameworkMessage(encode_data(decode_data(message).upper()))


if __name__ == "__main__":
    MesosExecutorDriver(Shouter(), use_addict=True).run()

// Runs the page's requests one at a time, and records which are pending.

export class TaskQueue {
  #pendingTasks = [];
  #chain = Promise.resolve();
  #onChange;
  #onError;

  /**
   * @param onChange Called when a task is added or has ended.
   * @param onError Awaited with the error of a task that failed.
   */
  constructor(onChange, onError) {
    this.#onChange = onChange;
    this.#onError = onError;
  }

  get isBusy() {
    return this.#pendingTasks.length > 0;
  }

  get hasPendingWrite() {
    return this.#pendingTasks.some((task) => task.isWrite);
  }

  /** Run `action` after the pending tasks, unless one of them fails. Resolve to whether it ran and succeeded. */
  enqueueTask(action, { isWrite }) {
    const task = { action, isWrite, isCancelled: false };
    this.#pendingTasks.push(task);
    this.#onChange();
    this.#chain = this.#chain.then(() => this.#runTask(task));
    return this.#chain;
  }

  async #runTask(task) {
    try {
      if (!task.isCancelled) await task.action();
      return !task.isCancelled;
    } catch (error) {
      await this.#onError(error);
      for (const pendingTask of this.#pendingTasks) pendingTask.isCancelled = true; // they assumed its success
      return false;
    } finally {
      this.#pendingTasks.shift();
      this.#onChange();
    }
  }
}

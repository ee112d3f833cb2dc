// A cache that loads one value at a time. Requests that fast scrolling has superseded are dropped.

export class Loader {
  #values = new Map();
  #queue = [];
  #isLoading = false;

  /** `load(key)` resolves to a value. After a failure, the value is the error. */
  constructor(load, onLoad, maxCount) {
    Object.assign(this, { load, onLoad, maxCount });
  }

  getValue(key) {
    return this.#values.get(key);
  }

  /** Replace the queue by `keys`, the most urgent first. */
  async requestValues(...keys) {
    this.#queue = keys;
    if (this.#isLoading) return;
    this.#isLoading = true;
    while (this.#queue.length) {
      const key = this.#queue.shift();
      if (this.#values.has(key)) continue;
      this.#values.set(key, await this.load(key).catch((error) => error));
      if (this.#values.size > this.maxCount) this.#values.delete(this.#values.keys().next().value);
      queueMicrotask(this.onLoad);
    }
    this.#isLoading = false;
  }

  clearValues() {
    this.#values.clear();
    this.#queue = [];
  }
}

package fft

import (
	"slices"
	"sync"

	"gokern/gokern/internal/cpu"
)

// The cache's bounds. Its bytes are counted by [shape.bytes].
const (
	mostWorkers = 256
	mostBytes   = 144 << 20
)

// cache keeps idle workers, whose tables take longer to make than a transform does.
type cache struct {
	mutex sync.Mutex
	idle  []*worker // the one used last comes last
	bytes int64
}

var workers cache

// ClearTables empties the CPU's cache.
func ClearTables() {
	workers.mutex.Lock()
	defer workers.mutex.Unlock()
	workers.idle, workers.bytes = nil, 0
}

// take returns a worker. One that is too large to keep lives in the scope.
func (c *cache) take(s *cpu.Scope, shape shape) *worker {
	c.mutex.Lock()
	for i, w := range slices.Backward(c.idle) {
		if w.shape == shape {
			c.remove(i)
			c.mutex.Unlock()
			return w
		}
	}
	c.mutex.Unlock()
	if shape.bytes() <= mostBytes {
		s = nil
	}
	return newWorker(s, shape)
}

func (c *cache) give(w *worker) {
	if w.bytes() > mostBytes {
		return
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.idle, c.bytes = append(c.idle, w), c.bytes+w.bytes()
	for len(c.idle) > mostWorkers || c.bytes > mostBytes {
		c.remove(0)
	}
}

func (c *cache) remove(i int) {
	c.bytes -= c.idle[i].bytes()
	c.idle = slices.Delete(c.idle, i, i+1)
}

package decoder

import (
	"cmp"
	"math"
	"time"
	"unsafe"

	"gokern/gokern/internal/device"
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
)

// depth is how many steps may be in flight. The host has all but one of their times to come back before the GPU runs dry.
const depth = 4

// queue is the host's side of the steps in flight: memory that both sides reach, and an event for each step. On the CPU every
// step has ended when it has been queued.
type queue struct {
	gpu    *device.GPU // nil for the CPU
	stream driver.Stream

	address driver.Address
	bytes   int64
	pinned  *device.Block
	plain   []uint64 // in place of that, on the CPU
	events  []driver.Event
}

// do runs work in the GPU's context, and not at all on the CPU.
func (q *queue) do(work func() error) error {
	if q.gpu == nil {
		return nil
	}
	return q.gpu.Do(work)
}

// open readies the queue for a job, once the steps of the last one have ended.
func (q *queue) open(stream driver.Stream, bytes int64) error {
	q.stream, bytes = stream, ops.PowerOfTwo(max(bytes, 1<<20)) // since freeing pinned memory stalls the GPU
	if q.gpu == nil && bytes > q.bytes {
		q.plain, q.bytes = make([]uint64, bytes/8), bytes
		q.address = driver.Address(unsafe.Pointer(&q.plain[0]))
	}
	return q.do(func() error {
		if state, err := stream.Capture(); err != nil || state != driver.Live {
			return cmp.Or(err, fault.New(fault.Value, "the decoder cannot run while a graph capture records or bars its stream"))
		}
		for len(q.events) < depth {
			event, err := driver.NewEvent(false)
			if err != nil {
				return err
			}
			q.events = append(q.events, event)
		}
		if err := q.events[0].Synchronize(); err != nil {
			return err
		}
		if bytes > q.bytes {
			larger, err := q.gpu.PinnedBlock(bytes, stream)
			if err != nil {
				return err
			}
			if q.pinned != nil {
				q.pinned.Release(0)
			}
			q.pinned, q.address, q.bytes = larger, driver.Address(larger.Value()), bytes
		}
		return q.pinned.Claim(stream, 0, math.MaxInt64, true)
	})
}

// close leaves the mark that open waits for.
func (q *queue) close() error { return q.mark(0) }

func (q *queue) send(to, from driver.Address, bytes int64) error {
	if q.gpu == nil {
		copy(unsafe.Slice((*byte)(to.Pointer()), bytes), unsafe.Slice((*byte)(from.Pointer()), bytes))
	}
	return q.do(func() error { return q.stream.Copy(to, from, bytes) })
}

func (q *queue) mark(turn int64) error {
	return q.do(func() error { return q.events[turn].Record(q.stream) })
}

// await gives up after the longest that Python's signal handlers should wait.
func (q *queue) await(turn int64) (done bool, err error) {
	done = true
	err = q.do(func() (err error) {
		done, err = device.Await(q.events[turn], 50*time.Millisecond)
		return err
	})
	return done, err
}

func (q *queue) release() {
	for _, event := range q.events {
		_ = q.do(event.Destroy) // there is nobody to tell
	}
	if q.pinned != nil {
		q.pinned.Release(0)
	}
}

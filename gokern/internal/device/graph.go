package device

import (
	"sync"

	"gokern/gokern/internal/driver"
)

// recorder is a stream that nothing else knows, so no other thread's work can land in a capture.
type recorder struct {
	sync.Mutex
	stream retried[driver.Stream]
}

// Capture returns the graph of what work queues on the stream that it is given. It belongs inside [GPU.Do].
func (g *GPU) Capture(work func(driver.Stream) error) (driver.Graph, error) {
	g.recorder.Lock()
	defer g.recorder.Unlock()
	stream, err := g.recorder.stream.get(driver.NewStream)
	if err != nil {
		return 0, err
	}
	return stream.Record(func() error { return work(stream) })
}

package device

import (
	"cmp"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/fault"
)

// maxLanes bounds the staging memory. One core copies at about a fifth of the bus's speed.
const maxLanes = 12

// Lane is a stream with a pinned buffer and a device buffer of one size. While one lane's chunk is being
// packed, others are on the bus or in a kernel.
type Lane struct {
	Stream       driver.Stream
	Host, Device driver.Address
}

// newLanes returns the idle lanes, none of which has its resources yet. There are at least two, so that
// even one core overlaps its copying with the GPU's.
func newLanes() chan *Lane {
	lanes := make(chan *Lane, min(max(runtime.GOMAXPROCS(0), 2), maxLanes))
	for range cap(lanes) {
		lanes <- new(Lane)
	}
	return lanes
}

// equip creates whatever the lane still lacks.
func (l *Lane) equip(bytes int64) (err error) {
	if l.Stream == 0 {
		l.Stream, err = driver.NewStream()
	}
	if l.Host == 0 && err == nil {
		l.Host, err = driver.AllocatePinned(bytes)
	}
	if l.Device == 0 && err == nil {
		l.Device, err = driver.Allocate(bytes)
	}
	return err
}

// Stage calls work once for each chunk, on as many lanes as there are and in the GPU's context, and stops
// at the first error. laneBytes is the same in every call. work leaves its lane's stream idle.
func (g *GPU) Stage(chunks, laneBytes int64, work func(lane *Lane, chunk int64) error) error {
	var next atomic.Int64
	drive := func() (err error) {
		defer fault.Recover(&err)
		lane := <-g.lanes
		defer func() { g.lanes <- lane }()
		return g.Do(func() error {
			err := lane.equip(laneBytes)
			for err == nil {
				chunk := next.Add(1) - 1
				if chunk >= chunks {
					return nil
				}
				err = work(lane, chunk)
			}
			next.Store(chunks)
			return errors.Join(err, lane.Stream.Synchronize())
		})
	}
	errs := make([]error, min(chunks, int64(cap(g.lanes))))
	var others sync.WaitGroup
	for i := 1; i < len(errs); i++ {
		others.Add(1)
		go func() {
			defer others.Done()
			errs[i] = drive()
		}()
	}
	errs[0] = drive()
	others.Wait()
	return cmp.Or(errs...)
}

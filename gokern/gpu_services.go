package gokern

import (
	"cmp"
	"runtime/cgo"
	"time"

	"gokern/gokern/internal/cublas"
	"gokern/gokern/internal/device"
	"gokern/gokern/internal/driver"
)

// What Python owns, and what it leaves in Go's keeping. A service names a Resource by its [cgo.Handle].
type (
	Resource  = device.Resource
	Reference = device.Reference
)

// Reap is [device.Reap].
func Reap(room []Reference) []Reference { return device.Reap(room) }

func stream(arg Arg) driver.Stream   { return driver.Stream(arg.Int) }
func address(arg Arg) driver.Address { return driver.Address(arg.Int) }
func event(arg Arg) driver.Event     { return driver.EventOf(uintptr(arg.Int)) }
func block(arg Arg) *device.Block    { return cgo.Handle(arg.Int).Value().(*device.Block) }

func streams(args []Arg) []driver.Stream {
	all := make([]driver.Stream, len(args))
	for i := range args {
		all[i] = stream(args[i])
	}
	return all
}

// truth answers a bool as an integer, which crosses sooner than JSON.
func truth(answer bool, err error) (any, error) {
	if answer {
		return int64(1), err
	}
	return int64(0), err
}

// begin serves a wait's first slice, and answers the wait only if it goes on.
func begin(w *device.Wait, err error) (any, error) {
	if err != nil {
		return nil, err
	}
	if ended, err := w.Ended(); ended || err != nil {
		return nil, cmp.Or(err, w.Close())
	}
	return w, nil
}

func contextOf(ordinal Arg) (driver.Context, error) {
	gpu, err := device.Get(int(ordinal.Int))
	if err != nil {
		return driver.Context{}, err
	}
	return gpu.Context()
}

// gpuServices take a GPU's ordinal first, and run in its context.
var gpuServices = map[string]func(gpu *device.GPU, args []Arg) (any, error){
	"tensor_map": encodeTensorMap,
	"open_cublas": func(gpu *device.GPU, args []Arg) (any, error) { // paths to try, the first call's stream
		return nil, cublas.Open(gpu, items(args[0]), stream(args[1]))
	},

	// These take bytes, or for borrowed memory its address, and then the home stream. They answer a block.
	"device_block": func(gpu *device.GPU, args []Arg) (any, error) {
		return gpu.DeviceBlock(args[0].Int, stream(args[1]))
	},
	"pinned_block": func(gpu *device.GPU, args []Arg) (any, error) {
		return gpu.PinnedBlock(args[0].Int, stream(args[1]))
	},
	"managed_block": func(gpu *device.GPU, args []Arg) (any, error) {
		return gpu.ManagedBlock(args[0].Int, stream(args[1]))
	},
	"borrowed_block": func(gpu *device.GPU, args []Arg) (any, error) {
		return gpu.Borrow(address(args[0]), stream(args[1])), nil
	},

	"available": func(gpu *device.GPU, _ []Arg) (any, error) { return gpu.Available() },
	"scratch": func(gpu *device.GPU, args []Arg) (any, error) { // bytes, stream
		return gpu.Scratch(args[0].Int, stream(args[1]))
	},

	"claim": func(_ *device.GPU, args []Arg) (any, error) { // block, stream, lo, hi, writing
		return nil, block(args[0]).Claim(stream(args[1]), args[2].Int, args[3].Int, args[4].Int != 0)
	},
	"lend": func(_ *device.GPU, args []Arg) (any, error) { // block, streams
		block(args[0]).Lend(streams(args[1:]))
		return nil, nil
	},
	"unlend": func(_ *device.GPU, args []Arg) (any, error) { // block, stream; answers whether it could
		return truth(block(args[0]).Unlend(stream(args[1])))
	},
	"keep": func(gpu *device.GPU, args []Arg) (any, error) { // stream, reference; answers whether it took that
		return truth(gpu.Keep(stream(args[0]), Reference(args[1].Int)))
	},
	"copy": func(gpu *device.GPU, args []Arg) (any, error) { // to, from, bytes, stream, then any that it comes between
		return nil, gpu.Between(stream(args[3]), streams(args[4:]), func(driver.Context) error {
			return stream(args[3]).Copy(address(args[0]), address(args[1]), args[2].Int)
		})
	},
	"copy_between": func(_ *device.GPU, args []Arg) (any, error) { // to, from, bytes, stream, then the GPUs of to and from
		to, toErr := contextOf(args[4])
		from, fromErr := contextOf(args[5])
		if err := cmp.Or(toErr, fromErr); err != nil {
			return nil, err
		}
		return nil, stream(args[3]).CopyBetween(address(args[0]), to, address(args[1]), from, args[2].Int)
	},

	// These answer nil, or a wait that "wait_on" continues.
	"wait_for_stream": func(gpu *device.GPU, args []Arg) (any, error) { // stream
		return begin(gpu.WaitFor(streams(args), func() {}))
	},
	"wait_for_block": func(_ *device.GPU, args []Arg) (any, error) { return begin(block(args[0]).Settle()) },
	"wait_for_all":   func(gpu *device.GPU, _ []Arg) (any, error) { return begin(gpu.WaitForAll(), nil) },
	"wait_for_frees": func(gpu *device.GPU, args []Arg) (any, error) { // bytes that may be left
		return begin(gpu.WaitForFrees(args[0].Int), nil)
	},
	"wait_on": func(_ *device.GPU, args []Arg) (any, error) { // wait; answers whether it is over
		return truth(cgo.Handle(args[0].Int).Value().(*device.Wait).Ended())
	},
	// For clocks: "wait_for_all" with no second thread, and no chance for Ctrl-C.
	"synchronize": func(*device.GPU, []Arg) (any, error) { return nil, driver.Synchronize() },

	"stream_create": func(gpu *device.GPU, _ []Arg) (any, error) { return gpu.NewStream() },
	"stream_wait": func(_ *device.GPU, args []Arg) (any, error) { // stream, event
		return nil, stream(args[0]).Wait(event(args[1]))
	},
	"order": func(gpu *device.GPU, args []Arg) (any, error) { // later stream, earlier stream
		return truth(gpu.Order(stream(args[0]), stream(args[1])))
	},
	"fork": func(gpu *device.GPU, args []Arg) (any, error) { // later stream, earlier stream
		return truth(gpu.Fork(stream(args[0]), stream(args[1])))
	},
	"capturing": func(_ *device.GPU, args []Arg) (any, error) { // stream
		state, err := stream(args[0]).Capture()
		return int64(state), err
	},
	"delay": func(gpu *device.GPU, args []Arg) (any, error) { // stream, nanoseconds
		return nil, gpu.Delay(stream(args[0]), time.Duration(args[1].Int))
	},

	"event_create": func(gpu *device.GPU, args []Arg) (any, error) { // with timing
		return gpu.NewEvent(args[0].Int != 0)
	},
	"event_record": func(_ *device.GPU, args []Arg) (any, error) { // event, stream
		return nil, event(args[0]).Record(stream(args[1]))
	},
	"event_wait": func(_ *device.GPU, args []Arg) (any, error) { // event, nanoseconds; answers whether it is done
		return truth(device.Await(event(args[0]), time.Duration(args[1].Int)))
	},
	"event_elapsed": func(_ *device.GPU, args []Arg) (any, error) { // start, end; answers milliseconds
		return event(args[0]).Until(event(args[1]))
	},
}

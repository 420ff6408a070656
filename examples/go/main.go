// Streams the answer to one question from a router. docs/grpc.md says how to generate the stubs.
//
//	go run . HOST:PORT "What is this?" [PICTURE]
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	pb "pdserve/v1"
)

// gRPC retries only a call whose answer has not begun, and waits as long as a full router asks.
const retries = `{"methodConfig": [{"name": [{"service": "pdserve.v1.InferenceService"}], "retryPolicy": {
	"maxAttempts": 3, "initialBackoff": "0.5s", "maxBackoff": "8s", "backoffMultiplier": 2,
	"retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED"]}}]}`

func ask(address string, parts []*pb.Part) error {
	connection, err := grpc.NewClient(address,
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultServiceConfig(retries))
	if err != nil {
		return err
	}
	defer connection.Close()
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	defer cancel()
	if key := os.Getenv("PDSERVE_API_KEY"); key != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+key)
	}

	stream, err := pb.NewInferenceServiceClient(connection).Generate(ctx, &pb.GenerateRequest{
		Prompt:   &pb.GenerateRequest_Chat{Chat: &pb.Chat{Messages: []*pb.Message{{Role: "user", Parts: parts}}}},
		Sampling: &pb.SamplingOptions{Temperature: proto.Float64(0), MaxTokens: proto.Int32(64)},
	})
	if err != nil {
		return err
	}
	for {
		event, err := stream.Recv()
		if err == io.EOF {
			fmt.Println()
			return nil
		}
		if err != nil {
			return explained(err, stream.Trailer())
		}
		fmt.Print(event.GetDelta().GetText())
	}
}

// explained gives the router's own account of a failure. A broken connection has none.
func explained(err error, trailer metadata.MD) error {
	var failure pb.Error
	if found := trailer.Get("pdserve-error-bin"); len(found) > 0 && proto.Unmarshal([]byte(found[0]), &failure) == nil {
		return fmt.Errorf("%v: %s", failure.Kind, failure.Message)
	}
	return err
}

func main() {
	log.SetFlags(0)
	if len(os.Args) < 3 || len(os.Args) > 4 {
		log.Fatal("usage: go run . HOST:PORT QUESTION [PICTURE]")
	}
	var parts []*pb.Part
	if len(os.Args) == 4 {
		data, err := os.ReadFile(os.Args[3])
		if err != nil {
			log.Fatal(err)
		}
		parts = append(parts, &pb.Part{Content: &pb.Part_Image{Image: &pb.Media{Source: &pb.Media_Data{Data: data}}}})
	}
	parts = append(parts, &pb.Part{Content: &pb.Part_Text{Text: os.Args[2]}})
	if err := ask(os.Args[1], parts); err != nil {
		log.Fatal(err)
	}
}

// Runs an exported text encoder from C, with no Python, and prints the hidden state of its first token.
//
//   embed LIBRARY MODEL.onnx cpu|cuda TOKEN_ID...
//
// `make native` builds and runs it.
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kFirstToken = 4, kMostTokens = 512, kInputs = 3 };

static const OrtApi* ort;

static void check(OrtStatus* status) {
  if (!status) return;
  fprintf(stderr, "embed: %s\n", ort->GetErrorMessage(status));
  exit(1);
}

static void use_cuda(OrtSessionOptions* options) {
  OrtCUDAProviderOptionsV2* cuda;
  check(ort->CreateCUDAProviderOptions(&cuda));
  check(ort->SessionOptionsAppendExecutionProvider_CUDA_V2(options, cuda));
  ort->ReleaseCUDAProviderOptions(cuda);
}

static OrtSession* open_session(OrtEnv* env, const char* library, const char* model, int on_gpu) {
  OrtSessionOptions* options;
  OrtSession* session;
  check(ort->CreateSessionOptions(&options));
  check(ort->RegisterCustomOpsLibrary_V2(options, library));  // the one call that ortops needs
  if (on_gpu) use_cuda(options);
  check(ort->CreateSession(env, model, options, &session));
  ort->ReleaseSessionOptions(options);
  return session;
}

// Gives [1, count, columns].
static OrtValue* encode(OrtSession* session, int64_t* ids, int64_t count) {
  int64_t mask[kMostTokens], types[kMostTokens] = {0};
  for (int i = 0; i < count; ++i) mask[i] = 1;
  const char* names[kInputs] = {"input_ids", "attention_mask", "token_type_ids"};
  const char* output_name = "last_hidden_state";
  int64_t* data[kInputs] = {ids, mask, types};
  const int64_t shape[] = {1, count};

  size_t used;  // a model without token types has the first two
  OrtMemoryInfo* host;
  OrtValue *inputs[kInputs], *output = NULL;
  check(ort->SessionGetInputCount(session, &used));
  check(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &host));
  for (int i = 0; i < kInputs; ++i) {
    check(ort->CreateTensorWithDataAsOrtValue(host, data[i], count * sizeof(int64_t), shape, 2,
                                              ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, &inputs[i]));
  }
  check(ort->Run(session, NULL, names, (const OrtValue* const*)inputs, used < kInputs ? used : kInputs,
                 &output_name, 1, &output));
  for (int i = 0; i < kInputs; ++i) ort->ReleaseValue(inputs[i]);
  ort->ReleaseMemoryInfo(host);
  return output;
}

static void print_first_token(OrtValue* hidden) {
  OrtTensorTypeAndShapeInfo* info;
  ONNXTensorElementDataType type;
  int64_t shape[3];
  float* values;
  check(ort->GetTensorTypeAndShape(hidden, &info));
  check(ort->GetTensorElementType(info, &type));
  check(ort->GetDimensions(info, shape, 3));
  ort->ReleaseTensorTypeAndShapeInfo(info);
  if (type != ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT)
    check(ort->CreateStatus(ORT_FAIL, "the output is not fp32"));
  check(ort->GetTensorMutableData(hidden, (void**)&values));
  for (int64_t i = 0; i < shape[2]; ++i) printf("%.7g\n", values[i]);
}

int main(int argc, char** argv) {
  const int count = argc - kFirstToken;
  if (count < 1 || count > kMostTokens || (strcmp(argv[3], "cpu") && strcmp(argv[3], "cuda"))) {
    fprintf(stderr, "usage: embed LIBRARY MODEL.onnx cpu|cuda TOKEN_ID... (up to %d)\n", kMostTokens);
    return 2;
  }
  int64_t ids[kMostTokens];
  for (int i = 0; i < count; ++i) {
    char* end;
    ids[i] = strtoll(argv[kFirstToken + i], &end, 10);
    if (*end) return fprintf(stderr, "embed: %s is not a token id\n", argv[kFirstToken + i]), 2;
  }

  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  if (!ort) return 1;  // the header is newer than the runtime, which has said so
  OrtEnv* env;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "embed", &env));
  OrtSession* session = open_session(env, argv[1], argv[2], !strcmp(argv[3], "cuda"));
  OrtValue* hidden = encode(session, ids, count);
  print_first_token(hidden);
  ort->ReleaseValue(hidden);
  ort->ReleaseSession(session);
  ort->ReleaseEnv(env);
  return 0;
}

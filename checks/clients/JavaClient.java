import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;

/** At its defaults, HttpClient offers an upgrade to HTTP/2 with every request. */
public class JavaClient {
  static final HttpClient CLIENT = HttpClient.newHttpClient();

  static void expect(String url, String body, String wanted) throws Exception {
    var json = HttpRequest.BodyPublishers.ofString(body.replace('\'', '"'));
    var request = HttpRequest.newBuilder(URI.create(url)).POST(json).build();
    var reply = CLIENT.send(request, HttpResponse.BodyHandlers.ofString());
    if (reply.statusCode() != 200 || !reply.body().contains(wanted)) {
      throw new AssertionError(url + " gave " + reply.body());
    }
  }

  public static void main(String[] servers) throws Exception {
    var chat = "{'temperature': 0, 'messages': [{'role': 'user', 'content': '%s'}], %s}";
    var question = "What is the capital of France?";
    var path = "/v1/chat/completions";
    expect(servers[0] + path, chat.formatted(question, "'max_tokens': 8"), "Paris");
    expect(servers[0] + path, chat.formatted(question, "'max_tokens': 8, 'stream': true"), "Paris");
    expect(servers[0] + "/v1/embeddings", "{'input': 'Hello'}", "\"embedding\":[");
    var tools = "'tools': [{'function': {'name': 'get_weather', 'parameters': {'properties': {'city': {'type': 'string'}}}}}]";
    expect(servers[1] + path, chat.formatted("What is the weather in Oslo?", tools), "\"tool_calls\":[");
  }
}
